# Class-balanced re-sampling from the first epoch.
base: erm.yaml
schedule: {name: resample}
