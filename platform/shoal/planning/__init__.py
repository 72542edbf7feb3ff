"""Whether a job fits, and how to make it fit. `shoal plan` and the workers share this."""
