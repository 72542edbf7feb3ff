"""The coordinator's decisions, as a pure function of what it observes. It imports no Ray."""
