"""Laying the frozen model over the ranks."""
