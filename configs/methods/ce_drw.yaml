# Cross-entropy with deferred re-weighting.
base: erm.yaml
schedule: {name: drw}
