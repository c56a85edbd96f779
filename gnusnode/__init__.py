"""A peer-to-peer daemon that serves a small language model faster, with the same answer."""

import os

__version__ = "0.4.0"

# Idle BLAS threads spin, and would take the cores that the model needs.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
