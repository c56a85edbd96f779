import json

import pytest
from llguidance import LLMatcher

from gnusnode.inference.engine.decoding.grammar_cache import GrammarCache

# An object may end after "b", and not after "a".
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "string"} for name in "xab"},
    "required": ["b"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("common", ["", '{"x": "y", "'])
def test_a_mask_after_a_rewind_is_that_of_the_new_path(model, common):
    start = GrammarCache(model).start(LLMatcher.grammar_from_json_schema(json.dumps(SCHEMA)), "t")
    encode = model.tokenizer.encode
    guessed, chosen = (encode(("" if common else '{"') + f'{key}": "text') for key in "ab")
    walker, straight = start.copy(), start.copy()
    walker.follow(encode(common) + guessed)
    abandoned = walker.mask()
    walker.rewind(len(guessed))
    walker.follow(chosen)
    straight.follow(encode(common) + chosen)
    assert walker.mask() == straight.mask() != abandoned
