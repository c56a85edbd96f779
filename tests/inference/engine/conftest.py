import pytest

from gnusnode.inference.model.loading import load_model
from gnusnode.inference.model.settings import ModelSettings


@pytest.fixture(scope="session")
def cramped():
    """The model with a context that a few requests fill."""
    loaded = load_model(ModelSettings(name="smollm2-135m", threads=1, context=256))
    yield loaded
    loaded.runtime.close()
