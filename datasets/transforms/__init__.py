"""Batched random image transforms. `base` defines their interface."""
