"""A model under training: its replicas over the ranks, its optimizers and their schedule."""
