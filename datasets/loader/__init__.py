"""Produces batches on the device, from memory or from image files. The entry point is `loader.Loader`."""
