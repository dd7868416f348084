"""Devices, sharding, and populations of runs."""
