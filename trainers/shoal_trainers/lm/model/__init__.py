"""The decoder and its layers, written for one device."""
