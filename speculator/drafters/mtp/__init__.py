"""A model's own multi-token prediction head."""
