"""Pricing a recorded answer under another policy."""
