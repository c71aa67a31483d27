"""How a chat model writes its thoughts, content and tool calls: one description, its parser and its grammar."""
