"""Checks on a finished answer, one file for each verifier."""
