"""The trainer, and self-supervised pre-training with ToBo."""
