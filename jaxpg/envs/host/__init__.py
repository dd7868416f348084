"""Environments that Python steps: batching, copying and validation of Gymnasium simulators."""
