"""The Flax layers. They need nothing of Shoal's loop."""
