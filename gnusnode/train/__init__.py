"""Distil heads from the node's own model. Only `fit.py` and `loss.py` need the `train` extra."""
