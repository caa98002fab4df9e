"""The sources `folder` and `list`: `directories` and `lists` fill one manifest, and `reader` turns it into `Splits`."""
