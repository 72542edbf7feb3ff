"""Renders plans, statuses and reports from plain data. It imports nothing from `shoal`."""
