"""Evaluation and generation with a saved model, in one process and without Ray."""
