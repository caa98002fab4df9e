"""Makes a checkout importable as the package `longtail`, regardless of its directory name.

Modules then have the same names as in the installed package, and `datasets` does not shadow a third-party package.
"""

from pathlib import Path

__path__ = [str(Path(__file__).parent)]
