"""The format of a run directory. Only `legacy` knows of formats before the current one."""
