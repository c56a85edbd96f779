"""Identity, keys, addresses, encoding and framing."""
