"""Compiler passes for collectives between CPU processes. They rewrite scheduled HLO as text."""
