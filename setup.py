"""Lists the packages to install. All other packaging settings are in pyproject.toml.

The checkout's root directory is the package `longtail`, regardless of its name. The package discovery of
pyproject.toml does not support that layout.
"""

from setuptools import find_packages, setup

EXCLUDED_PACKAGES = ["benchmarks*", "build*", "data", "data.*", "results*", "runs*", "scripts*", "tests*"]

subpackages = [f"longtail.{name}" for name in find_packages(exclude=EXCLUDED_PACKAGES)]

# `script_name` excludes this file from the package.
setup(packages=["longtail", *subpackages], script_name="setup.py")
