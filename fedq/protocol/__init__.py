"""What sites and the aggregator share: messages, masks, links and the update rule. No I/O."""
