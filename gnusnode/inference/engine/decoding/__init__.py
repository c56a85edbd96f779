"""Sampling, the grammar cache and detokenizing."""
