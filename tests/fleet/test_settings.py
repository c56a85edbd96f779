import socket

import pytest

from gnusnode.base.errors import SettingError
from gnusnode.base.home import Home
from gnusnode.node.config import load_config


def test_names_and_labels_have_one_spelling(tmp_path):
    (tmp_path / "config.toml").write_text('[node]\nlabels = [" Zu\u0308rich ", "Zürich", ""]\n')
    device = load_config(Home(tmp_path), ["node.name=till\u00a0 7\n"]).node.device()
    assert (device.name, device.labels) == ("till 7", ("Zürich",))
    assert load_config(Home(tmp_path)).node.device().name == socket.gethostname()


@pytest.mark.parametrize(
    "setting",
    ["node.name=" + "x" * 65, "node.name=\x1b[2J", "node.labels=" + ",".join(map(str, range(17)))],
)
def test_what_would_not_fit_an_announcement_is_refused_by_name(tmp_path, setting):
    with pytest.raises(SettingError, match=setting.partition("=")[0]):
        load_config(Home(tmp_path), [setting])
