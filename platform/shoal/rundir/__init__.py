"""The run directory. It may be a bucket, so nothing here appends or renames."""
