"""`gnusnode vtg`, on a home's files and through a running daemon."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from gnusnode.base.errors import GnusError
from gnusnode.base.home import Home
from gnusnode.base.tenants import load_tenants
from gnusnode.cli.commands.vtg import app
from gnusnode.swarm.protocol.keys import rotate
from tests.support.daemons import eventually
from tests.support.graphs import ANSWER, TENANTS, draft, graph_in, published_by, receive, teach
from tests.support.operators import Fleet, all_reach
from tests.support.specialists import random_specialist

KEY = TENANTS["default"].key
PEER_ANSWER = tuple(range(200, 220))


def make_home(path, key=KEY):
    path.mkdir()
    (path / "swarm.key").write_text(key.hex())
    (path / "config.toml").write_text('[swarm]\nkey_file = "swarm.key"\n')
    return path


def vtg(home, *words):
    arguments = [*map(str, words), "--home", str(home)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).output


def edges_in(home):
    return json.loads(vtg(home, "stats", "--json"))["edges"]


@pytest.fixture
def warm(tmp_path):
    home = make_home(tmp_path / "warm")
    graph, peer = graph_in(home / "vtg"), graph_in(tmp_path / "peer")
    teach(graph)
    teach(peer, PEER_ANSWER, prompt=[6])
    receive(graph, published_by(1, peer))
    graph.close()
    return home


def test_stats_names_the_tenants_and_kinds(warm):
    shown = vtg(warm, "stats")
    assert f"{edges_in(warm)} edges in" in shown
    assert "default" in shown
    assert "workflow_transition" in shown


def test_an_export_warms_another_device_with_the_same_key(tmp_path, warm):
    cold, file = make_home(tmp_path / "cold"), tmp_path / "graph"
    vtg(warm, "export", file)
    for _ in range(2):
        vtg(cold, "import", file)
    assert edges_in(cold) == edges_in(warm)
    graph = graph_in(cold / "vtg")
    assert draft(graph) == ANSWER
    assert draft(graph, prompt=[6]) == PEER_ANSWER
    assert published_by(2, graph) == []  # it signs only what it verified itself


def test_a_node_still_shares_the_edges_that_it_verified_after_importing_them(tmp_path, warm):
    busier, file = make_home(tmp_path / "busier"), tmp_path / "graph"
    graph = graph_in(busier / "vtg")
    teach(graph, [7, 8, 9], prompt=[9])
    teach(graph, times=9)
    graph.close()
    vtg(busier, "export", file)

    def shared():
        fragments = published_by(2, graph_in(warm / "vtg"))
        return {edge[:2] for each in fragments for edge in each.edges.tolist()}

    before = shared()
    vtg(warm, "import", file)
    assert before and shared() == before


def test_a_tenant_with_no_shared_key_imports_its_own_export(tmp_path):
    home, file = tmp_path / "home", tmp_path / "graph"
    home.mkdir()
    graph = graph_in(home / "vtg", tenants=load_tenants(Home(home), {}, None))
    teach(graph)
    graph.close()
    vtg(home, "export", file)
    vtg(home, "forget", "default")
    vtg(home, "import", file)
    assert edges_in(home) == graph.stats().edges > 0


def test_a_device_invited_after_a_revocation_imports_an_older_ones_export(tmp_path, warm):
    invited, file = make_home(tmp_path / "invited", rotate(KEY, b"secret")), tmp_path / "graph"
    vtg(warm, "export", file)
    vtg(invited, "import", file)
    assert edges_in(invited) == edges_in(warm)


@pytest.mark.parametrize(
    ("key", "spoil", "cause"),
    [
        (bytes(32), lambda data: data, "with this node's key"),
        (KEY, lambda data: data[:-9], "damaged"),
        (KEY, lambda data: data[:15] + b"\x09" + data[16:], "newer gnusnode"),
        (KEY, lambda data: b"", "not from `gnusnode vtg export`"),
    ],
)
def test_a_bad_import_names_its_cause_and_changes_nothing(tmp_path, warm, key, spoil, cause):
    other, file = make_home(tmp_path / "other", key), tmp_path / "graph"
    vtg(warm, "export", file)
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(GnusError, match=cause):
        vtg(other, "import", file)
    assert edges_in(other) == 0


def test_forget_erases_edges_and_heads_and_refuses_a_name_it_does_not_know(warm):
    heads = warm / "heads" / "default"
    heads.mkdir(parents=True)
    (heads / "frozen_micro_mtp.general.safetensors").touch()
    with pytest.raises(GnusError, match="This node has: default"):
        vtg(warm, "forget", "defualt")
    assert "1 head. Peers will not refill it" in vtg(warm, "forget", "default")
    assert edges_in(warm) == 0
    assert not heads.exists()
    assert "forgotten" in vtg(warm, "stats")


def test_lifting_the_ban_keeps_what_was_learned_since(warm):
    vtg(warm, "forget", "default")
    graph = graph_in(warm / "vtg")
    teach(graph)
    graph.close()
    vtg(warm, "refill", "default")
    graph = graph_in(warm / "vtg")
    assert graph.shares("default") and draft(graph) == ANSWER


def test_dropping_fragments_keeps_all_else(warm):
    (warm / "specialists" / "default").mkdir(parents=True)
    assert "Dropped 0" not in vtg(warm, "drop-fragments", "default")
    graph = graph_in(warm / "vtg")
    assert not len(graph.fragments("default")) and draft(graph, prompt=[6]) != PEER_ANSWER
    assert draft(graph) == ANSWER and published_by(2, graph)
    assert (warm / "specialists" / "default").exists()


def test_the_commands_reach_a_running_daemon(tmp_path, start_daemon):
    (tmp_path / "swarm.key").write_text(KEY.hex())
    node, file = start_daemon({"swarm.key_file": tmp_path / "swarm.key"}), tmp_path / "graph"

    def accepted():
        gnus = {"learn": False, "drafters": ["vtg_lookup"]}
        reply = node.chat("Name a fruit.", max_tokens=8, gnus=gnus)
        return reply["gnus"]["accepted"]

    node.chat("Name a fruit.", max_tokens=8)
    edges = eventually(lambda: edges_in(node.home))  # It learns after it has replied.
    vtg(node.home, "export", file)
    assert f"{edges} edges" in vtg(node.home, "forget", "default")
    assert (node.status()["vtg"]["edges"], accepted()) == (0, 0)
    vtg(node.home, "import", file)
    assert node.status()["vtg"]["edges"] == edges
    assert accepted() > 0


def test_a_published_specialist_is_erased_with_no_daemon_and_the_fleet_hears_why(
    tmp_path, model, new_home
):
    (tmp_path / "acme.key").write_text("ac" * 32)
    acme = {"tenants.acme.key_file": tmp_path / "acme.key"}
    with Fleet(tmp_path) as fleet:
        shutil.copytree(new_home(), tmp_path / "till")
        till = fleet.start("till", settings=acme | {"model.name": "smollm2-135m"})
        for version in 1, 2:
            fleet.order(till, "publish", random_specialist(tmp_path, model, version=version))
        others = random_specialist(tmp_path, model, "menus")
        fleet.order(till, "publish", others, "--tenant=acme")
        all_reach(till, 3, 1)
        till.stop()

        # The swarm's key was a flag of the daemon's, which this command does not have.
        flags = [f"--set={key}={value}" for key, value in acme.items()]
        flags.append("--set=tenants.shop.keep_feedback=true")
        assert "published" not in vtg(till.home, "forget", "shop", *flags)
        said = vtg(till.home, "forget", "default", *flags)
        assert "the specialist orders, 2 published files" in said
        left = [*till.home.glob("fleet-files/*/data"), *till.home.glob("specialists/*/*.gguf")]
        assert not [*till.home.glob("specialists/default/*")]
        assert [path.read_bytes() for path in left] == [others.read_bytes()] * 2

        till.start()
        newer = random_specialist(tmp_path, model, version=3)
        assert "vtg refill default" in fleet.order(till, "publish", newer)
        assert "vtg refill default" in " ".join(till.status()["faults"])
        assert "Dropped" in vtg(till.home, "drop-fragments", "default")
        assert "may refill" in vtg(till.home, "refill", "default")
        assert "1 published file" in vtg(till.home, "forget", "default", "--refill")
        till.stop()
        till.start()
        fleet.order(till, "publish", random_specialist(tmp_path, model, version=4))
        all_reach(till, 5, 1)
        assert {each["version"] for each in till.status()["specialists"]} == {1, 4}
