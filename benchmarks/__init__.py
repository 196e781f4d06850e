"""Latency and task success, compared with baselines. See docs/benchmarks.md."""
