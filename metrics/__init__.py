"""Classification metrics and confidence intervals. This package does not import torch."""
