"""What a training job computes: built-in models and users' own trainers."""
