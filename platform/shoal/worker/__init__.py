"""The JAX process of one host. It needs neither Ray nor MLflow."""
