"""Judges of a finished answer, one file for each mode."""
