"""A whole federation as real processes on one machine."""
