import filecmp

import pytest

from gnusnode.cli.commands.specialist import node
from gnusnode.errors import GnusError
from gnusnode.home import Home
from gnusnode.model.progress import unreported
from gnusnode.train.specialist.served import read_served


def test_a_model_that_only_the_service_can_read_comes_through_its_socket(
    daemon, model_file, tmp_path, monkeypatch
):
    with node(Home(daemon.home)) as send:
        assert read_served(send, "default", tmp_path, unreported).model_path == model_file
        monkeypatch.setenv("GNUSNODE_CACHE", str(tmp_path / "another-user"))
        copied = read_served(send, "default", tmp_path, unreported).model_path
    assert copied.parent == tmp_path and filecmp.cmp(copied, model_file, shallow=False)


def test_an_unknown_tenant_is_named_before_any_training(daemon, tmp_path):
    with node(Home(daemon.home)) as send, pytest.raises(GnusError, match="No tenant 'acne'"):
        read_served(send, "acne", tmp_path, unreported)
