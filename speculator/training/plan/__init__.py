"""What a run will do: its settings, its sizes and its memory."""
