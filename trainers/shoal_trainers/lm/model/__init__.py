"""The decoder and its layers, written as the program of one device inside `shard_map`."""
