"""Scenarios with real processes, a real broker and a real clock."""
