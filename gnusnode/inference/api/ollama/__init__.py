"""Ollama's API, as a translation to and from chat and text completions."""
