"""Benchmarks: each module has `run()`, which measures, and `show()`, which prints what it measured."""
