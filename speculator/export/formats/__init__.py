"""A file for each family, which writes it in each of its formats and reads it back."""
