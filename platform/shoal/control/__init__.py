"""The coordinator: its policy, and the Ray actors that carry the policy out. It imports no JAX."""
