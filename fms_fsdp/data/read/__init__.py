"""Finding files, and a reader for each format. Nothing here knows what a column means."""
