# LDAM with deferred re-weighting (Cao et al. 2019).
base: ldam.yaml
schedule: {name: drw}
