"""The run directory. It may be a bucket one day, so nothing here appends or renames."""
