"""What joins your own model to fedq. The PyTorch and scikit-learn adapters are extras."""
