"""Measures a worker's memory, and says where it went."""
