"""Starting a serving engine, to find how fast a drafter makes it and which settings are fastest."""
