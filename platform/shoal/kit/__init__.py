"""Parts for trainer authors: a Flax helper, gradient accumulation, masks and optimizers."""
