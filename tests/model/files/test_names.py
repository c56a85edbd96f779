import pytest

from gnusnode.model.files.names import cache_key, parse

RELEASED_KEYS = {
    "smollm2-360m": "SmolLM2-360M-Instruct-9d536c727874",
    "smollm2-135m": "SmolLM2-135M-Instruct-bee2ef906ea7",
}


@pytest.mark.parametrize("name", RELEASED_KEYS)
def test_a_released_name_keeps_its_file_in_the_cache(name):
    assert cache_key(parse(name)) == RELEASED_KEYS[name]
