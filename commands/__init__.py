"""The commands of train.py: argument parsing and printing.

Each command imports the rest of the project after it has parsed its arguments, so that --help does not import torch.
"""
