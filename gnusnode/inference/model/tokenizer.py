"""Text to tokens and back, by the model's own vocabulary."""

import ctypes
from collections.abc import Iterable

import llama_cpp

from gnusnode.base.errors import BadRequest

# What llama.cpp matches in text only when it is told to parse special tokens.
_CONTROL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_SPARE_TOKENS = 8
_SPACE = " \t\n\r\v\f"  # C's isspace, which llama.cpp strips by


class Tokenizer:
    """A model's vocabulary. Any thread may use it, for as long as the model is open."""

    def __init__(self, vocab: llama_cpp.llama_vocab_p) -> None:
        self.vocab = vocab
        self.size: int = llama_cpp.llama_vocab_n_tokens(vocab)
        tokens = range(self.size)
        self._pieces = _read_pieces(vocab, tokens)
        self.controls: dict[str, int] = {
            self.spelling(token): token
            for token in tokens
            if not self._pieces[token] and llama_cpp.llama_vocab_get_attr(vocab, token) & _CONTROL
        }
        self._attributes = {
            token: llama_cpp.llama_vocab_get_attr(vocab, token) for token in self.controls.values()
        }
        self.ends = frozenset(t for t in tokens if llama_cpp.llama_vocab_is_eog(vocab, t))
        first, last = llama_cpp.llama_vocab_bos(vocab), llama_cpp.llama_vocab_eos(vocab)
        self.bos: int | None = first if llama_cpp.llama_vocab_get_add_bos(vocab) else None
        self.bos_text = self.spelling(first)
        self.eos_text = self.spelling(last)

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """Adds no token of its own. Only with `special` can text spell a control token."""
        try:
            data = text.encode()
        except UnicodeEncodeError:
            raise BadRequest(
                "The text holds half of a surrogate pair, which is no character."
            ) from None
        room = len(data) + _SPARE_TOKENS
        while True:
            tokens = (llama_cpp.llama_token * room)()
            count = llama_cpp.llama_tokenize(
                self.vocab, data, len(data), tokens, room, False, special
            )
            if count >= 0:
                return tokens[:count]
            room = -count

    def encode_between(self, before: int | None, text: str, after: int | None) -> list[int]:
        """Plain text between control tokens, some of which take the whitespace beside them."""
        if before is not None and self._attributes[before] & llama_cpp.LLAMA_TOKEN_ATTR_RSTRIP:
            text = text.lstrip(_SPACE)
        if after is not None and self._attributes[after] & llama_cpp.LLAMA_TOKEN_ATTR_LSTRIP:
            text = text.rstrip(_SPACE)
        return self.encode(text)

    def with_bos(self, tokens: list[int]) -> list[int]:
        return tokens if self.bos is None or tokens[:1] == [self.bos] else [self.bos, *tokens]

    def piece(self, token: int) -> bytes:
        """What the token adds to an answer: maybe part of a character; nothing for a control."""
        return self._pieces[token]

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join([self._pieces[token] for token in tokens]).decode(errors="replace")

    def spelling(self, token: int) -> str:
        """The token as the vocabulary writes it; empty if there is no such token."""
        if not 0 <= token < self.size:
            return ""
        text: bytes = llama_cpp.llama_vocab_get_text(self.vocab, token)
        return text.decode(errors="replace")


def _read_pieces(vocab: llama_cpp.llama_vocab_p, tokens: range) -> list[bytes]:
    buffer = ctypes.create_string_buffer(64)
    pieces = []
    for token in tokens:
        while (
            n := llama_cpp.llama_token_to_piece(vocab, token, buffer, len(buffer), 0, False)
        ) < 0:
            buffer = ctypes.create_string_buffer(-n)
        pieces.append(buffer.raw[:n])
    return pieces
