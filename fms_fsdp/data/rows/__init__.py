"""From columns, messages and logs to examples: text, token ids or chats."""
