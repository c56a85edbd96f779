"""Corrections and unsure answers that a node keeps, as examples for the next teaching."""
