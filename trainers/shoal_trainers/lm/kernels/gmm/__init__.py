"""Grouped matmuls, which multiply each expert's tokens by that expert's weights."""
