"""Measurements of speed and learning. Each module with a `main` is a command."""
