"""Identity, signed messages, gossip, sync, routing and reputation."""
