"""The sentence encoder, which all of a process's output heads share."""

from functools import cache

from gnusnode.inference.chat.prompt.length import MAX_TOKEN_CHARACTERS
from gnusnode.inference.model.embedding import EmbeddingModel
from gnusnode.inference.model.forward import Floats

ENCODER = "all-minilm"


@cache
def load_encoder() -> EmbeddingModel:
    """Pulls it if need be. Raises `ModelError` if it cannot be had."""
    return EmbeddingModel.load(ENCODER, threads=1)


def sentence_vector(text: str) -> Floats:
    encoder = load_encoder()
    return encoder.embed(text[: MAX_TOKEN_CHARACTERS * encoder.context], truncate=True).vector
