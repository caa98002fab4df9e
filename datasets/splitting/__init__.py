"""Assigns images to splits and folds, keeping related images together. The entry points are in `splitter`."""
