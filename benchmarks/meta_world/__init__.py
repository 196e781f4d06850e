"""The stack's policies and a flat baseline on Meta-World: python -m benchmarks.meta_world"""
