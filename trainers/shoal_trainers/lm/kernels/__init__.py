"""The inner loops. Each works on one device's arrays, inside `shard_map`."""
