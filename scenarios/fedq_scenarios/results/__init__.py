"""What a scenario leaves in its folder, simulated or live, and how that is judged."""
