# Cross-entropy with deferred re-sampling.
base: erm.yaml
schedule: {name: drs}
