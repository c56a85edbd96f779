"""Cheap guesses at the next tokens, one file for each back end."""
