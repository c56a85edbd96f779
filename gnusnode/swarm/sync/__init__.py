"""Exchanging graph fragments with peers."""
