"""Workarounds that make collectives between CPU processes private and correct."""
