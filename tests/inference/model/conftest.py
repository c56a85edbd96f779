import pytest
from huggingface_hub import constants

from gnusnode.inference.model.files import hub as client
from tests.inference.model.checkpoints import write_checkpoint
from tests.inference.model.hubs import serving_hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty cache, and a hub whose repository holds the checkpoint in `tmp_path/tiny`."""
    monkeypatch.setenv("GNUSNODE_CACHE", str(tmp_path / "cache"))
    with serving_hub() as hub:
        hub.files = {f.name: f.read_bytes() for f in write_checkpoint(tmp_path / "tiny").iterdir()}
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(client, "sleep", hub.pauses.append)
        yield hub
