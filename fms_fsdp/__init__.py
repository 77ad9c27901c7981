"""A frozen model and a data stream, at any scale. Knows nothing of drafting."""
