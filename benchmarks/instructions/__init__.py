"""Which sentences a model accepts: `python -m benchmarks.instructions`."""
