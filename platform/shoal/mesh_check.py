"""A released import path for `shoal.parallel.validate`."""

from shoal.parallel.validate import Division

__all__ = ["Division"]
