"""Mosquitto configuration, and the private broker of a local run."""
