"""Identity, keys, encoding, framing and the `Network` interface."""
