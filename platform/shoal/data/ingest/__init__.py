"""Reads users' files, checks them, and tokenizes them into the token cache."""
