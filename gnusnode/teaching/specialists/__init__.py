"""Specialists: small parts that teach the model one job of one tenant."""
