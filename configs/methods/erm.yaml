# Empirical risk minimization: cross-entropy with the default recipe, that of Cao et al. 2019.
loss: {name: ce}
schedule: {name: erm}
