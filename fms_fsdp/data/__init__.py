"""Training data: sources (text, chat, tables) become shards (Arrow), which become a stream of rows."""
