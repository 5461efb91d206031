"""Demonstrations on generated data."""
