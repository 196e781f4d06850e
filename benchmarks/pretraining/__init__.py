"""The effect of pre-training, at budgets that fit two cores."""
