"""Federated genome-wide association studies."""
