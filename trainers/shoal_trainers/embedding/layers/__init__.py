"""The Flax layers. They also work outside Shoal's training loop."""
