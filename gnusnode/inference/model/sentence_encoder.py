"""all-minilm as specialists use it: a text's vector has the same bytes on every CPU.

llama.cpp's back ends round differently, so this runs the network itself. Weights are multiplied by
our kernels. Every other sum is of whole numbers below 2^53, and so is exact in any order. Curves
come from tables, and the rest is single IEEE operations.

Specialists' heads are fitted to these vectors, so they and the encoder's bytes are stored formats.
"""

import hashlib
import math
import string
import threading
import unicodedata
from itertools import islice
from typing import Any

import gguf
import msgspec
import numpy as np
from numpy.typing import NDArray

from gnusnode.base.errors import ModelError
from gnusnode.inference.model.files import cache
from gnusnode.inference.model.files.names import EMBEDDING_MODEL, TensorType
from gnusnode.inference.model.files.quantise import quantise
from gnusnode.inference.model.forward import Floats
from gnusnode.inference.model.kernels.matrix import Matrix
from gnusnode.inference.model.llama.gguf_reader import read_header, read_vocabulary

# The SHA-256 of the only bytes that are read as an encoder.
DIGEST = "71bb41dfc2ba9c9fad593646e5d363410f991459dc4d7f4c0c0fe18d25d8ee9d"
ENCODER_BYTES = 24_486_838
LAYERS, HEADS, WIDTH = 6, 12, 384
MAX_TOKENS = 256  # The rest of a text is not read.
_MAX_CHARACTERS = 32 * MAX_TOKENS
_MAX_WORD = 100  # characters. A longer word is unknown
_QUERIES_AT_ONCE = 32  # which bounds the memory of attention
_WORD_START = "\N{LOWER ONE EIGHTH BLOCK}"
_UNKNOWN, _FIRST, _LAST = 100, 101, 102
_PIECES = "token_embd.weight"
# Two features of the state are many times the rest, which 8 bits would then round coarsely. So they
# are scaled down, and the weights that read them are scaled up.
_DAMPING = np.where(np.isin(np.arange(WIDTH), (99, 223)), 0.25, 1).astype(np.float32)
_READ_THE_STATE = ("attn_q.weight", "attn_k.weight", "attn_v.weight", "ffn_up.weight")

_GRID = 4096  # What is summed is first rounded to this many steps in 1,
_LARGEST = 2**21  # and to no more steps than this.
_STEPS = 256  # of a table, in 1
_REACH = 12 * _STEPS  # of a table, from 0
_UNIT = 2**16  # Tables are rounded to this many steps, so coarsely that every libm agrees.
_DECAY = np.rint([_UNIT * math.exp(-at / _STEPS) for at in range(_REACH + 1)])
_NORMAL_CDF = np.rint(
    [_UNIT / 2 * math.erfc(-at / _STEPS / math.sqrt(2)) for at in range(-_REACH, _REACH + 1)]
).astype(np.float32) / np.float32(_UNIT)

Doubles = NDArray[np.float64]


class _StoredTensor(msgspec.Struct, array_like=True):
    kind: TensorType
    rows: int
    data: memoryview

    def floats(self, rows: list[int] | slice = slice(None)) -> Floats:
        stored = np.frombuffer(self.data, np.uint8).reshape(self.rows, -1)[rows]
        return gguf.dequantize(stored, gguf.GGMLQuantizationType[self.kind])


_Stored = tuple[
    list[str], dict[str, _StoredTensor]
]  # the vocabulary and the weights, in MessagePack


class SentenceEncoder:
    """Any number of threads may use it at once."""

    def __init__(self, data: bytes) -> None:
        _check(data)
        self.data = data
        vocabulary, tensors = msgspec.msgpack.decode(data, type=_Stored)
        self._tokens = {piece: token for token, piece in enumerate(vocabulary)}
        self._pieces = tensors.pop(_PIECES)
        self._matrices = {n: Matrix(t.floats()) for n, t in tensors.items() if _is_matrix(n)}
        self._floats = {n: t.floats() for n, t in tensors.items() if not _is_matrix(n)}

    def encode(self, text: str) -> Floats:
        """A vector of length 1."""
        tokens = self.tokenize(text)
        x = self._pieces.floats(tokens) + self._floats["token_types.weight"][0]
        x = self._norm("token_embd_norm", x + self._floats["position_embd.weight"][: len(tokens)])
        for layer in (f"blk.{index}" for index in range(LAYERS)):
            damped = x * _DAMPING
            attended = _attend(*(self._linear(f"{layer}.attn_{part}", damped) for part in "qkv"))
            x += self._linear(f"{layer}.attn_output", attended)
            x = self._norm(f"{layer}.attn_output_norm", x)
            inner = _gelu(self._linear(f"{layer}.ffn_up", x * _DAMPING))
            x += self._linear(f"{layer}.ffn_down", inner)
            x = self._norm(f"{layer}.layer_output_norm", x)
        mean = np.rint(_whole(x).mean(axis=0))
        return np.asarray(mean / math.sqrt(mean @ mean), np.float32)

    def tokenize(self, text: str) -> list[int]:
        tokens = (token for word in _words(text[:_MAX_CHARACTERS]) for token in self._spell(word))
        return [_FIRST, *islice(tokens, MAX_TOKENS - 2), _LAST]

    def _spell(self, word: str) -> list[int]:
        """WordPiece: the longest piece that fits, again and again."""
        if len(word) > _MAX_WORD:
            return [_UNKNOWN]
        tokens, mark = [], _WORD_START
        while word:
            ends = range(len(word), 0, -1)
            end = next((end for end in ends if mark + word[:end] in self._tokens), None)
            if end is None or word.startswith(_WORD_START):
                return [_UNKNOWN]
            tokens.append(self._tokens[mark + word[:end]])
            word, mark = word[end:], ""
        return tokens

    def _linear(self, name: str, x: Floats) -> Floats:
        result = self._matrices[f"{name}.weight"] @ x
        result += self._floats[f"{name}.bias"]
        return result

    def _norm(self, name: str, x: Floats) -> Floats:
        whole = _whole(x)
        mean = whole.sum(axis=1, keepdims=True) / WIDTH
        variance = (whole * whole).sum(axis=1, keepdims=True) / WIDTH - mean * mean
        normal = ((whole - mean) / np.sqrt(variance)).astype(np.float32)
        return np.asarray(normal * self._floats[f"{name}.weight"] + self._floats[f"{name}.bias"])


_shared: SentenceEncoder | None = None
_loading = threading.Lock()


def load_encoder(data: bytes | memoryview | None = None) -> SentenceEncoder:
    """The process's one encoder. Without a specialist's `data`, the first call pulls the model."""
    global _shared
    with _loading:
        if _shared is None:
            _shared = SentenceEncoder(_convert() if data is None else bytes(data))
        elif data is not None:
            _check(data)
        return _shared


def _check(data: bytes | memoryview) -> None:
    """The kernels trust the shapes that they are given, so no other bytes may reach them."""
    if hashlib.sha256(data).hexdigest() != DIGEST:
        raise ModelError("The sentence encoder is missing, damaged or of another kind.")


def _convert() -> bytes:
    path, _ = cache.resolve_sound(EMBEDDING_MODEL)
    tensors = {}
    with path.open("rb") as file:
        for name, info in sorted(read_header(path).tensors.items()):
            kind: TensorType = "Q8_0" if _is_matrix(name) or name == _PIECES else "F16"
            rows = info.read(file) / _DAMPING if name.endswith(_READ_THE_STATE) else info.read(file)
            tensors[name] = _StoredTensor(
                kind, len(rows), memoryview(quantise(rows, kind).tobytes())
            )
    return msgspec.msgpack.encode((read_vocabulary(path), tensors))


def _is_matrix(name: str) -> bool:
    return name.startswith("blk.") and name.endswith(".weight") and "_norm" not in name


def _words(text: str) -> list[str]:
    """As BERT splits a text: in lower case, without accents, with marks and Han set apart."""
    return "".join(map(_spaced, unicodedata.normalize("NFD", text))).split()


def _spaced(character: str) -> str:
    category = unicodedata.category(character)
    if character in "\t\n\r":
        return " "
    if category in ("Mn", "Cc", "Cf", "Co", "Cs") or character == "\N{REPLACEMENT CHARACTER}":
        return ""
    is_han = category == "Lo" and unicodedata.name(character, "").startswith("CJK")
    if is_han or category.startswith("P") or character in string.punctuation:
        return f" {character} "
    return character.lower()


def _whole(x: Floats) -> Doubles:
    return np.rint(x * _GRID).clip(-_LARGEST, _LARGEST).astype(np.float64)


def _look_up(table: NDArray[Any], at: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(table.take(np.rint(at).astype(np.intp), mode="clip"))


def _gelu(x: Floats) -> Floats:
    return np.asarray(x * _look_up(_NORMAL_CDF, x * _STEPS + _REACH))


def _attend(*parts: Floats) -> Floats:
    count = len(parts[0])
    queries, keys, values = (_whole(x).reshape(count, HEADS, -1).swapaxes(0, 1) for x in parts)
    mixed = np.empty((HEADS, count, WIDTH // HEADS), np.float32)
    for first in range(0, count, _QUERIES_AT_ONCE):
        rows = slice(first, first + _QUERIES_AT_ONCE)
        scores = queries[:, rows] @ keys.swapaxes(1, 2)
        below_best = scores.max(axis=2, keepdims=True) - scores
        weights = _look_up(_DECAY, below_best * (_STEPS / _GRID**2 / math.sqrt(WIDTH // HEADS)))
        mixed[:, rows] = weights @ values / (weights.sum(axis=2, keepdims=True) * _GRID)
    return mixed.swapaxes(0, 1).reshape(count, WIDTH)
