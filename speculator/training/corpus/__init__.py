"""Text that the base model generates for itself."""
