"""Keys of our own in a converted model, for what GGUF has no standard key for."""

NORMALISE_KEY = "gnusnode.embedding.normalise"  # whether vectors are scaled to length 1
MAX_TOKENS_KEY = "gnusnode.embedding.max_tokens"  # the longest text that it was trained to embed
