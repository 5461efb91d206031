"""`fedq demo inversion`: what leaks from generated people, as each protection is taken away."""
