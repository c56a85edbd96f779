"""Texts to vectors, by a model of their own."""

import os
import re
import threading
import unicodedata
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import llama_cpp
import numpy as np

from gnusnode.errors import BadRequest, ModelError
from gnusnode.model.files import cache
from gnusnode.model.files.metadata import MAX_TOKENS_KEY, NORMALISE_KEY
from gnusnode.model.forward import Floats, Row
from gnusnode.model.llama import log
from gnusnode.model.llama.batch import LlamaBatch
from gnusnode.model.llama.threads import default_threads
from gnusnode.model.loading import public_name
from gnusnode.model.progress import Progress
from gnusnode.model.tokenizer import Tokenizer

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
    """One text's vector."""

    vector: Floats
    tokens: int  # that the model read, with those that it puts around a text


class EmbeddingModel:
    """A loaded embedding model. Any thread may use it, and they take turns."""

    def __init__(self, name: str, path: Path, fingerprint: bytes, threads: int) -> None:
        self.name, self.fingerprint, self.size_bytes = name, fingerprint, path.stat().st_size
        self.path = path
        self._lock = threading.Lock()
        log.listen()
        llama_cpp.llama_backend_init()
        with ExitStack() as owned:
            self._load(path, owned)
            self._start(path, threads, owned)
            self._owned = owned.pop_all()
        self._open = True

    @classmethod
    def load(
        cls, name: str, threads: int | None = None, progress: Progress | None = None
    ) -> "EmbeddingModel":
        """Pull the model if need be, and open it."""
        path, fingerprint = cache.resolve_sound(name, progress)
        return cls(public_name(name), path, fingerprint, threads or default_threads())

    def _load(self, path: Path, owned: ExitStack) -> None:
        params = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = 0
        params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE  # read, so that the file may change
        overrides = (llama_cpp.llama_model_kv_override * 2)()  # an empty one ends the list
        overrides[0].key = _STRIP_ACCENTS.encode()  # false, since `_prepared` does that
        overrides[0].tag = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_BOOL
        params.kv_overrides = overrides
        model = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        if not model:
            raise ModelError(f"Cannot load {path}: {log.cause()}.")
        owned.callback(llama_cpp.llama_model_free, model)
        self._model = model
        self.dimensions: int = llama_cpp.llama_model_n_embd_out(model)
        trained = llama_cpp.llama_model_n_ctx_train(model) or MAX_CONTEXT
        self.context: int = min(
            int(self._metadata(MAX_TOKENS_KEY) or trained), trained, MAX_CONTEXT
        )
        # Files from elsewhere do not say, and other servers normalise all of them.
        self._normalises = self._metadata(NORMALISE_KEY) != "false"

    def _start(self, path: Path, threads: int, owned: ExitStack) -> None:
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = params.n_batch = params.n_ubatch = self.context
        params.n_threads = params.n_threads_batch = threads
        params.embeddings = params.no_perf = True
        context = llama_cpp.llama_init_from_model(self._model, params)
        if not context:
            raise ModelError(f"Cannot run {path}: {log.cause()}.")
        owned.callback(llama_cpp.llama_free, context)
        vocab = llama_cpp.llama_model_get_vocab(self._model)
        if not vocab or llama_cpp.llama_pooling_type(context) not in _POOLINGS:
            raise ModelError(f"{self.name} is not an embedding model. `all-minilm` is one.")
        self._context, self._batch = context, LlamaBatch(self.context, 1)
        self._tokenizer = Tokenizer(vocab)
        around = (llama_cpp.llama_token * 2)()
        count = llama_cpp.llama_tokenize(vocab, b"", 0, around, len(around), True, False)
        leading = int(self._tokenizer.bos is not None)
        self._before, self._after = around[:leading], around[leading:count]

    def _prepared(self, text: str) -> str:
        """Do what BERT's tokenizer does and llama.cpp's does not."""
        if self._metadata("tokenizer.ggml.model") != "bert":
            return text
        lowercase = self._metadata("tokenizer.ggml.normalizer.lowercase")
        if (self._metadata(_STRIP_ACCENTS) or lowercase) != "false":
            # llama.cpp would also drop most of Hangul, and the vowel signs of Indic scripts.
            decomposed = unicodedata.normalize("NFD", text)
            text = "".join(c for c in decomposed if unicodedata.category(c) != "Mn")
        return _LONG_WORD.sub(_UNKNOWN_WORD, text)

    def _metadata(self, key: str) -> str:
        text = bytes(16)
        size = llama_cpp.llama_model_meta_val_str(self._model, key.encode(), text, len(text))
        return text[: max(size, 0)].decode()

    def embed(self, text: str, truncate: bool = False) -> Embedding:
        """It blocks. A text past the context is refused, or with `truncate` cut to fit."""
        with self._lock:
            if not self._open:
                raise ModelError("The embedding model is closed.")
            tokens = self._tokens(text, truncate)
            vector = self._pooled(tokens)
        if self._normalises:
            vector /= max(float(np.linalg.norm(vector)), 1e-12)
        return Embedding(vector, len(tokens))

    def _tokens(self, text: str, truncate: bool) -> list[int]:
        own = self._tokenizer.encode(self._prepared(text))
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
            raise ModelError(f"A pass of the embedding model failed: {log.cause()}.")
        values = llama_cpp.llama_get_embeddings_seq(self._context, 0)
        return np.array(values[: self.dimensions], np.float32)

    def close(self) -> None:
        """Waits for the text in hand."""
        with self._lock:
            self._open = False
            self._owned.close()
