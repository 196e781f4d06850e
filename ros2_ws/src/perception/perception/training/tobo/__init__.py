"""Token Bottleneck: an encoder from unlabelled video."""
