"""Attention, matmul and loss kernels. Each works on one device's arrays, inside `shard_map`."""
