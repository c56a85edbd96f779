import pytest

from gnusnode.model.files.names import cache_key, parse

RELEASED_KEYS = {
    "smollm2-360m": "SmolLM2-360M-Instruct-9d536c727874",
    "smollm2-135m": "SmolLM2-135M-Instruct-bee2ef906ea7",
    "smollm2-135m:q8_0": "SmolLM2-135M-Instruct-e3fa2482f45b",
    "Qwen/Qwen2.5-0.5B-Instruct": "Qwen2_5-0_5B-Instruct-6c7645166d16",
}


@pytest.mark.parametrize("name", RELEASED_KEYS)
def test_a_released_name_keeps_its_file_in_the_cache(name):
    assert cache_key(parse(name)) == RELEASED_KEYS[name]
