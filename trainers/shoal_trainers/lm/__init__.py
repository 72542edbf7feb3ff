"""Decoder-only language models, with experts and sparse attention, and their staged training."""
