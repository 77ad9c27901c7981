"""From shards to training rows, in an order that is a pure function of their number."""
