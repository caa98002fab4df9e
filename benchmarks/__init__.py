"""Benchmarks of longtail against plain PyTorch, run by `scripts/benchmark.sh`. This package is not installed."""
