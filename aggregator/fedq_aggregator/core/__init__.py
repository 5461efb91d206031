"""The aggregator's protocol logic. No I/O."""
