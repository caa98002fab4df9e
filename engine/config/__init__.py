"""Configs, from YAML files to validated `Config` objects.

`loading` merges files and overrides, `resolver` validates the result against `schema`, `grid` expands a file into its
runs, and `experiment_id` names the run directories.
"""
