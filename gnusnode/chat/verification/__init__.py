"""Running verifiers, holding back the stream, and repairing answers."""
