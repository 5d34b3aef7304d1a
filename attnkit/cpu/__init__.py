"""The CPU stages, in Numba."""

import os

IMPORTED_IN_PROCESS = os.getpid()  # any other process that reads this was forked
