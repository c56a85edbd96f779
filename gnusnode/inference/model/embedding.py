"""Texts to vectors, by a model of their own."""

import re
import threading
import unicodedata
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import llama_cpp
import numpy as np

from gnusnode.base.errors import BadRequest, ModelError
from gnusnode.inference.model.files import architectures, cache
from gnusnode.inference.model.forward import Floats, Row
from gnusnode.inference.model.llama import backend
from gnusnode.inference.model.llama.batch import LlamaBatch
from gnusnode.inference.model.llama.gguf_reader import read_header
from gnusnode.inference.model.llama.threads import default_threads
from gnusnode.inference.model.loading import public_name
from gnusnode.inference.model.tokenizer import Tokenizer

MAX_CONTEXT = 2048  # a text is one pass, whose memory grows with the square of its length
_LONG_WORD = re.compile(r"[0-9A-Za-z]{101,}")
_UNKNOWN_WORD = "\N{UNCERTAINTY SIGN}"  # no word piece spells it
_STRIP_ACCENTS = "tokenizer.ggml.normalizer.strip_accents"
_POOLINGS = (
    llama_cpp.LLAMA_POOLING_TYPE_MEAN,
    llama_cpp.LLAMA_POOLING_TYPE_CLS,
    llama_cpp.LLAMA_POOLING_TYPE_LAST,
)


@dataclass(frozen=True)
class Embedding:
    """One text's vector, of length 1."""

    vector: Floats
    tokens: int  # that the model read, with those that it puts around a text


class EmbeddingModel:
    """A loaded embedding model. Any thread may use it, and they take turns."""

    def __init__(self, name: str, path: Path, fingerprint: bytes, threads: int) -> None:
        self.name, self.fingerprint, self.size_bytes = name, fingerprint, path.stat().st_size
        self.path = path
        self._lock = threading.Lock()
        self._facts = read_header(path).metadata
        self._prompt = self._facts.get(architectures.PROMPT_KEY, "")
        with ExitStack() as owned:
            self._load(path, owned)
            self._start(path, threads, owned)
            self._owned = owned.pop_all()
        self._open = True

    @classmethod
    def load(cls, name: str, threads: int | None = None) -> "EmbeddingModel":
        """Pull the model if need be, and open it."""
        path, _ = cache.resolve_sound(name)
        if architectures.NORMALISE_KEY in read_header(path).metadata:
            cache.convert_again(name)
        path, fingerprint = cache.resolve_sound(name)
        return cls(public_name(name), path, fingerprint, threads or default_threads())

    def _load(self, path: Path, owned: ExitStack) -> None:
        params = backend.model_params(gpu_layers=0)
        params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE  # read, so that the file may change
        overrides = (llama_cpp.llama_model_kv_override * 2)()  # an empty one ends the list
        overrides[0].key = _STRIP_ACCENTS.encode()  # false, since `_prepared` does that
        overrides[0].tag = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_BOOL
        params.kv_overrides = overrides
        self._model = backend.load_weights(path, params, owned)
        self._width = llama_cpp.llama_model_n_embd_out(self._model)
        self.dimensions: int = self._facts.get(architectures.DIMENSIONS_KEY, self._width)
        trained = llama_cpp.llama_model_n_ctx_train(self._model) or MAX_CONTEXT
        declared = self._facts.get(architectures.MAX_TOKENS_KEY, trained)
        self.context: int = min(declared, trained, MAX_CONTEXT)

    def _start(self, path: Path, threads: int, owned: ExitStack) -> None:
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = params.n_batch = params.n_ubatch = self.context
        params.n_threads = params.n_threads_batch = threads
        params.embeddings = params.no_perf = True
        self._skips_prompt = self._facts.get(architectures.SKIP_PROMPT_KEY, False)
        if self._skips_prompt:  # llama.cpp would pool every token
            params.pooling_type = llama_cpp.LLAMA_POOLING_TYPE_NONE
        context = backend.new_context(path, self._model, params)
        owned.callback(llama_cpp.llama_free, context)
        vocab = llama_cpp.llama_model_get_vocab(self._model)
        pools = self._skips_prompt or llama_cpp.llama_pooling_type(context) in _POOLINGS
        if not (vocab and pools):
            raise ModelError(f"{self.name} is not an embedding model. `all-minilm` is one.")
        self._context, self._batch = context, LlamaBatch(self.context, 1)
        self._tokenizer = Tokenizer(vocab)
        around = (llama_cpp.llama_token * 2)()
        count = llama_cpp.llama_tokenize(vocab, b"", 0, around, len(around), True, False)
        leading = int(self._tokenizer.bos is not None)
        self._before, self._after = around[:leading], around[leading:count]

    def _encode(self, text: str) -> list[int]:
        if self._facts.get(architectures.LOWERCASE_KEY):
            text = text.lower()
        if self._facts.get("tokenizer.ggml.model") == "bert":
            text = self._prepared(text)
        return self._tokenizer.encode(text)

    def _prepared(self, text: str) -> str:
        """Do what BERT's tokenizer does and llama.cpp's does not."""
        lowercase = self._facts.get("tokenizer.ggml.normalizer.lowercase", True)
        if self._facts.get(_STRIP_ACCENTS, lowercase):
            # llama.cpp would also drop most of Hangul, and the vowel signs of Indic scripts.
            decomposed = unicodedata.normalize("NFD", text)
            text = "".join(c for c in decomposed if unicodedata.category(c) != "Mn")
        return _LONG_WORD.sub(_UNKNOWN_WORD, text)

    def embed(self, text: str, truncate: bool = False) -> Embedding:
        """It blocks. A text past the context is refused, or with `truncate` cut to fit."""
        with self._lock:
            if not self._open:
                raise ModelError("The embedding model is closed.")
            tokens = self._tokens(text, truncate)
            vector = self._pooled(tokens)[: self.dimensions]
        return Embedding(vector / max(float(np.linalg.norm(vector)), 1e-12), len(tokens))

    def _tokens(self, text: str, truncate: bool) -> list[int]:
        own = self._encode(self._prompt + text)
        added = len(self._before) + len(self._after)
        if len(own) + added > self.context and not truncate:
            raise BadRequest(
                f"The text is {len(own) + added} tokens, and {self.name} takes {self.context}. "
                "Split it, and embed the parts.",
                param="input",
                code="context_length_exceeded",
            )
        if not (own or added):
            raise BadRequest("The text is empty.", param="input")
        return [*self._before, *own[: self.context - added], *self._after]

    def _pooled(self, tokens: list[int]) -> Floats:
        if memory := llama_cpp.llama_get_memory(self._context):  # only a decoder has a KV cache
            llama_cpp.llama_memory_clear(memory, False)
        rows = [Row(token, position, (0,), True) for position, token in enumerate(tokens)]
        if llama_cpp.llama_decode(self._context, self._batch.fill(rows)):
            raise ModelError(f"A pass of the embedding model failed: {backend.cause()}.")
        if not self._skips_prompt:
            values = llama_cpp.llama_get_embeddings_seq(self._context, 0)
            return np.array(values[: self._width], np.float32)
        values = llama_cpp.llama_get_embeddings(self._context)
        skipped = min(len(self._before) + len(self._encode(self._prompt)), len(tokens) - 1)
        states = np.ctypeslib.as_array(values, (len(tokens), self._width))[skipped:]
        is_mean = self._facts["bert.pooling_type"] == llama_cpp.LLAMA_POOLING_TYPE_MEAN
        return np.array(states.mean(axis=0) if is_mean else states[0], np.float32)

    def close(self) -> None:
        """Waits for the text in hand."""
        with self._lock:
            self._open = False
            self._owned.close()
