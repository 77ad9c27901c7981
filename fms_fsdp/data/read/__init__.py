"""Finding files, and a reader for each format."""
