"""The coordinator, its decisions, and the Ray actors that own hosts. No JAX."""
