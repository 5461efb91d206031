"""What the coordinator and the sites keep on disk, and what they send each other by e-mail."""
