# Unweighted cross-entropy with Cui's recipe.
base: [erm.yaml, ../recipes/cui.yaml]
