"""Grammars: compile one, so that this process's limits meet it before the engine does."""

import re


def compile_grammar(grammar: str) -> bool:
    """Whether it compiles. Bytes stand in for the model's vocabulary."""
    from llguidance import LLMatcher, LLTokenizer  # only schemas with patterns need it

    any_control = re.sub(r"<\[\d+]>", "<[0]>", grammar)
    matcher = LLMatcher(LLTokenizer("byte"), any_control, log_level=0)
    matcher.compute_bitmask()
    return not matcher.is_error()
