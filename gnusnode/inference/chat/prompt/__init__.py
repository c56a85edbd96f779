"""A job's prompt and grammar, and the format and parser of tool calls."""
