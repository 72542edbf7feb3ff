"""The trainers that come with Shoal. The platform finds them by import path."""
