"""Fetch, convert, template, tokenize and run a language model."""
