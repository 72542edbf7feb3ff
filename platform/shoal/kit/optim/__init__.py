"""Optimizers, their learning-rate schedules, and offloading their state."""
