"""Vocabularies with no weights, and a model's side of an answer played through them."""

import random
from contextlib import contextmanager
from dataclasses import replace

import gguf
import llama_cpp
from gguf.vocab import bytes_to_unicode
from llguidance import LLMatcher

from gnusnode.inference.chat.prompt.answer_reader import joined
from gnusnode.inference.drafters.schema_rule import GrammarState
from gnusnode.inference.engine.decoding.grammar_cache import GrammarCache
from gnusnode.inference.engine.request import Token
from gnusnode.inference.model.llama import backend
from gnusnode.inference.model.template import Template
from gnusnode.inference.model.tokenizer import Tokenizer


def write_vocabulary(path, controls, name="bytes"):
    """A token for each byte, and the control tokens. The first of those ends an answer."""
    plain = [*bytes_to_unicode().values(), "ab"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(name)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*controls, *plain])
    kinds = [gguf.TokenType.CONTROL] * len(controls) + [gguf.TokenType.NORMAL] * len(plain)
    writer.add_token_types(kinds)
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


@contextmanager
def open_vocabulary(path):
    backend.start()
    options = llama_cpp.llama_model_default_params()
    options.vocab_only = True
    handle = llama_cpp.llama_model_load_from_file(bytes(path), options)
    assert handle, f"llama.cpp cannot read {path}"
    try:
        yield Tokenizer(llama_cpp.llama_model_get_vocab(handle))
    finally:
        llama_cpp.llama_model_free(handle)


def with_template(model, source, tokenizer=None):
    """The model with another template. With another tokenizer too, it cannot be run."""
    tokenizer = tokenizer or model.tokenizer
    template = Template(source, tokenizer)
    return replace(model, template=template, tokenizer=tokenizer, stop_tokens=tokenizer.ends)


def spelt(tokenizer, tokens):
    """The tokens' text, with control tokens spelt out."""
    return b"".join(tokenizer.piece(t) or tokenizer.spelling(t).encode() for t in tokens).decode()


class Player:
    """Writes answers in a model's place, under the real grammar, and reads them as a node does."""

    def __init__(self, model):
        self._tokenizer = model.tokenizer
        self._vocabulary = GrammarCache(model).tokenizer()

    def accepts(self, prepared, text):
        if prepared.request.grammar is None:
            return True
        matcher = LLMatcher(self._vocabulary, prepared.request.grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        tokens = self._encode(text)
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    def read(self, prepared, text):
        """The whole answer as one delta."""
        assert self.accepts(prepared, text), f"the grammar refuses {text!r}"
        return self._read(prepared, self._encode(text))

    def improvise(self, prepared, seed, model_answer):
        """An answer that the grammar allows, of random tokens and random runs of another answer."""
        chance, source = random.Random(seed), self._encode(model_answer)
        matcher, tokens = LLMatcher(self._vocabulary, prepared.request.grammar, log_level=0), []
        while not matcher.is_accepting():
            run = source[chance.randrange(len(source)) :][: chance.randint(1, 40)]
            run = run[: matcher.validate_tokens(run)]
            if not run or chance.random() < 0.2:
                allowed = GrammarState(matcher).allowed(self._tokenizer.size)
                run = [chance.choice(allowed.tolist())]
            assert matcher.consume_tokens(run), matcher.get_error()
            tokens += run
        return self._read(prepared, tokens)

    def _encode(self, text):
        """As it follows other text: at the very start, SentencePiece would add a space."""
        start = len(self._tokenizer.encode("\x02"))
        return self._tokenizer.encode(f"\x02{text}", special=True)[start:]

    def _read(self, prepared, tokens):
        reader = prepared.reader()
        deltas = [reader.read(Token(t, self._tokenizer.piece(t), None)) for t in tokens]
        return joined([*deltas, reader.finish()])
