"""Execution of many runs. `launcher.launch_jobs` is the entry point.

`scheduling` orders the jobs, `preflight` validates them, `local` or `slurm` trains them, and `progress` prints the ETA.
"""
