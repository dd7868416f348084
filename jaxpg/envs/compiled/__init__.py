"""Environments that are pure JAX functions, stepped inside the compiled program."""
