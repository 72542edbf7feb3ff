"""Copies a run's journal to MLflow, from a process of its own."""
