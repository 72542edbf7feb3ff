"""A released import path for `shoal.checkpoint.reader`."""

from shoal.checkpoint.reader import StoredArray, StoredModel

__all__ = ["StoredArray", "StoredModel"]
