"""Image file decoding. This package must not import torch, because the decoding workers import it."""
