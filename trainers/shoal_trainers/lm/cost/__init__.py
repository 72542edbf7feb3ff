"""A step's FLOPs and activation memory, counted from shapes."""
