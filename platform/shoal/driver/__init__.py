"""A launch, from the job's checks to the coordinator's start: preflight, resume and rollback."""
