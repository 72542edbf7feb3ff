"""Turns the files of a source into shards of the token cache, and describes the result."""
