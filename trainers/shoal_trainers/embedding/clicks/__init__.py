"""Predicts a click from a row of a Parquet or CSV file."""
