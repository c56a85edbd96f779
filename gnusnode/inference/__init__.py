"""The inference server: from an HTTP request to the model's tokens, with drafts on the way."""
