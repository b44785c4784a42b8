"""Benchmarks for asv and pytest-benchmark."""
