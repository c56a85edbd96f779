import pytest

from tests.support.templates import CONTROLS
from tests.support.vocabularies import Player, open_vocabulary, with_template, write_vocabulary


@pytest.fixture(scope="session")
def small_vocabulary(tmp_path_factory):
    path = write_vocabulary(tmp_path_factory.mktemp("vocabulary") / "bytes.gguf", CONTROLS)
    with open_vocabulary(path) as tokenizer:
        yield tokenizer


@pytest.fixture(scope="session")
def using(model, small_vocabulary):
    """`using(template)` is a model with that template and the control tokens of every format."""
    return lambda source: with_template(model, source, small_vocabulary)


@pytest.fixture(scope="session")
def player(using):
    return Player(using(""))
