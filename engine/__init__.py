"""Turns a config file into a finished run directory. Each subpackage imports only those listed before it.

config/        Loads and validates configs, and expands grids.
training/      Implements the training step, the epoch and evaluation.
acceleration/  Replaces those with faster equivalents: fused kernels, CUDA graphs and folded batch norm.
runs/          Trains one run, resumes it, and writes its directory.
launch/        Orders and validates many runs, and assigns them to devices.
"""
