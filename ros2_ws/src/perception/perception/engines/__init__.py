"""Runtimes for the networks: TensorRT, OpenVINO and PyTorch."""
