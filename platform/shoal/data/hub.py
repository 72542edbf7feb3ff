"""Finds a tokenizer's files, given a path, a bucket's URL or a hub id."""

from shoal.pretrained.pins import local_path
from shoal.storage.text_io import read_json

__all__ = ["local_path", "read_json"]
