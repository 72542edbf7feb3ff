"""A stage's programs: their shapes, their compiler options and the compilation cache."""
