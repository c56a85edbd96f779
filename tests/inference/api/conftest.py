import pytest

from tests.support.daemons import Daemon
from tests.support.http_clients import TOOL_TEMPLATE, openai_client


@pytest.fixture
def client(daemon):
    with openai_client(daemon) as opened:
        yield opened


@pytest.fixture(scope="session")
def guarded(new_home):
    """A daemon with tenants, a port, one slot, one place in the queue and a tool template."""
    home = new_home()
    (home / "acme.keys").write_bytes(b"\xef\xbb\xbf# the kiosks\r\n\r\n  acme-key \r\n")
    (home / "bolt.keys").write_text("bolt-key\n")
    (home / "tools.jinja").write_text(TOOL_TEMPLATE)
    (home / "config.toml").write_text(
        """
        model.template_file = "tools.jinja"
        engine = { slots = 1, queue = 1 }
        tenants.acme.api_key_file = "acme.keys"
        tenants.bolt.api_key_file = "bolt.keys"
        tenants.lab.public = false

        [api]
        port = 0
        aliases = ["gpt-4o-mini", "llama*"]
        max_tokens = 5
        metrics_file = "gnusnode.prom"
        metrics_file_s = 0.2
        """
    )
    with Daemon(home) as running:
        yield running


@pytest.fixture(scope="session")
def kiosk(new_home):
    """A daemon with a port, a page that may use it, embeddings, and short greedy answers."""
    settings = {"api.port": 0, "api.max_tokens": 40, "model.temperature": 0}
    settings |= {"api.embedding_model": "all-minilm", "api.allowed_origins": "http://*.shop.test"}
    settings |= {"api.allowed_hosts": "host.docker.internal"}
    with Daemon(new_home(), settings) as running:
        yield running
