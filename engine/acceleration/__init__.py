"""Optimizations of the training step and of evaluation. The entry point is `accelerator.accelerate`."""
