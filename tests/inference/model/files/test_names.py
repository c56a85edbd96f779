import pytest

from gnusnode.inference.model.files.names import cache_key, parse
from gnusnode.inference.model.settings import DEFAULT_MODEL

RELEASED_KEYS = {
    "smollm2-360m": "SmolLM2-360M-Instruct-9d536c727874",
    "smollm2-135m": "SmolLM2-135M-Instruct-bee2ef906ea7",
    "smollm2-135m:q8_0": "SmolLM2-135M-Instruct-e3fa2482f45b",
    "Qwen/Qwen2.5-0.5B-Instruct": "Qwen2_5-0_5B-Instruct-6c7645166d16",
}


def test_a_known_name_has_a_precision_that_a_variant_overrides():
    assert parse(DEFAULT_MODEL) == parse(f"{DEFAULT_MODEL}:q5_0_m") != parse(f"{DEFAULT_MODEL}:f16")
    assert parse("all-minilm").variant == "f16"


@pytest.mark.parametrize("name", RELEASED_KEYS)
def test_a_released_name_keeps_its_file_in_the_cache(name):
    assert cache_key(parse(name)) == RELEASED_KEYS[name]
