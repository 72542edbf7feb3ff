"""A released import path for `shoal.parallel.layout`."""

from shoal.parallel.layout import Layout

__all__ = ["Layout"]
