"""Kernels in C that make a pass of several rows cheap, and its logits independent of the batch."""
