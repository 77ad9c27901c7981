"""From a frozen model and its data to a trained drafter."""
