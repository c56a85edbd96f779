"""Requests that one node answers for another."""
