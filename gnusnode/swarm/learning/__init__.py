"""Sharing outcomes, policies and heads."""
