"""Whole federations on one machine: local runs, scenarios, demos and benchmarks."""
