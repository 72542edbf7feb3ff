"""Predicts the next word of a text from the words before it."""
