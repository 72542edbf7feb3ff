"""The job file: its schema, and how text becomes a checked `Job`."""
