"""The token cache, and reading examples by range from it and from token files."""
