"""Compiled grammars, kept because a fleet sends the same few all day."""

import ctypes
import threading
from functools import cached_property, lru_cache

import llama_cpp
from llguidance import LLTokenizer

from gnusnode.inference.drafters.schema_rule import GrammarState
from gnusnode.inference.model.heap import trim_heap
from gnusnode.inference.model.loading import Model

KEPT = 16
CONTROL_MARK = b"\xff"  # how llguidance is told that no text can spell a token


class GrammarCache:
    """The most recently used grammars, compiled. Safe to use from any thread."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._lock = threading.Lock()
        self._compiled = lru_cache(KEPT)(self._compile)

    def start(self, grammar: str, tenant: str) -> GrammarState:
        """A rule at the grammar's start. Tenants cannot tell by timing what others have sent."""
        return self._compiled(grammar, tenant).copy()

    def tokenizer(self) -> LLTokenizer:
        with self._lock:
            return self._tokenizer

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        # llguidance's own adapter reads the whole vocabulary again, which takes a second.
        tokenizer = self._model.tokenizer
        built: LLTokenizer = LLTokenizer.from_llamacpp(  # type: ignore[attr-defined]
            tokens=[
                tokenizer.piece(token) or CONTROL_MARK + tokenizer.spelling(token).encode()
                for token in range(tokenizer.size)
            ],
            vocab_ptr=tokenizer.vocab,
            tokenize_fptr=ctypes.cast(
                llama_cpp.llama_cpp._lib.llama_tokenize, ctypes.c_void_p
            ).value,
            eos_token=sorted(self._model.stop_tokens),
        )
        trim_heap()
        return built

    def _compile(self, grammar: str, tenant: str) -> GrammarState:
        return GrammarState.compile(grammar, self.tokenizer())
