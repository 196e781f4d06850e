"""Model-predictive control: plans action chunks from tokens and a goal image with a world model."""
