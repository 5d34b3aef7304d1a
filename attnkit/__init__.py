"""A readable ladder of attention kernels, from three plain loops to Hopper."""

from attnkit import reference
from attnkit.api import attention, explain
from attnkit.errors import UnsupportedError
from attnkit.registry import stage, stages

__version__ = "0.1.0"
__all__ = ["UnsupportedError", "attention", "explain", "reference", "stage", "stages"]
