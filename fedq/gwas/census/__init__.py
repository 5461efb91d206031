"""Who holds each variant. `holders` is a site's side, and `catalogue` the aggregator's."""
