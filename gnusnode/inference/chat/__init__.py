"""From a job (messages, tools, schema) to a checked answer."""
