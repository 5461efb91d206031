"""Made-up data for scenarios and demos, and a stand-in model."""
