"""Snapshots: copies of the training state in host memory, which outlive the worker."""
