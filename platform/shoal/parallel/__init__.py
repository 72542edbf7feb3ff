"""The device mesh: how slices become its axes, and how arrays are sharded over them."""
