"""Everything that touches py-libp2p. It is imported only by a node that joins a swarm."""
