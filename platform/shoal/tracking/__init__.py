"""The journal of a run, and its readers: status, the console and MLflow."""
