"""Handshake, member directory, address book, reputation and revocation."""
