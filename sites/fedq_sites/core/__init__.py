"""A site's protocol logic. No I/O."""
