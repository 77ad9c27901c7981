"""From examples to shards."""
