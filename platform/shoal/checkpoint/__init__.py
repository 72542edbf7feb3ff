"""Checkpoints: writing them with Orbax, committing them, and reading them without a mesh."""
