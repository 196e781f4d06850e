"""Policy ablations: python -m benchmarks.ablations"""
