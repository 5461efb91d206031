"""The real site and aggregator logic, driven in virtual time over a modelled network."""
