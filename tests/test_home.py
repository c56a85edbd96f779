"""What a node does with a home that is old, damaged, or from a newer release."""

import os
import re
from dataclasses import asdict
from functools import partial

import lmdb
import pytest

from gnusnode.base.errors import GnusError
from gnusnode.base.home import Home, VersionedJsonFile
from gnusnode.inference.engine.cost_profiler import cost_key
from gnusnode.inference.model.default import kept_model
from gnusnode.inference.model.files.cache import cache_folder
from gnusnode.inference.model.loading import load_model
from gnusnode.node.config import load_config
from gnusnode.node.membership import Membership, read_keys
from gnusnode.node.services import Services
from gnusnode.swarm.learning.head_offers import OfferStore
from tests.support.daemons import gnusnode
from tests.support.engines import COSTS
from tests.support.homes import (
    CURRENT,
    FIXTURES,
    HEAD,
    QUESTION,
    facts,
    facts_since_first_release,
    unpack,
)

RECORDS = [
    "calibration.json",
    "costs.json",
    "decree.json",
    "head-offers.json",
    "kernels.json",
    "manifest.json",
    "model.json",
    "policy.json",
    "reputation.json",
    "rollout.json",
    "roster.json",
    "sequence.json",
    "traffic.json",
    "vtg/forgotten.json",
]
SHARD = "vtg/shard.mdb"
REBUILT = [*RECORDS, SHARD, HEAD]
IRREPLACEABLE = ["identity.json", "private.key", "swarm.key", "config.toml"]
# Their own packages' tests damage these.
TENANT_FILES = [
    "feedback/kept/corrections-00000001.jsonl",
    "jobs/kept/orders.json",
    "specialists/kept/orders.gguf",
    "vtg/forgotten-gone",
]


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 - 1])


def garble(path):
    """JSON stays valid, with one digit changed. Other files get a wrong bit in every page."""
    data = bytearray(path.read_bytes())
    if path.suffix == ".json":
        place = max(map(data.rfind, b"0123456789"))
        data[place] = ord("2" if data[place] == ord("3") else "3")
    else:
        for place in range(4000, len(data), 4096):
            data[place] ^= 1
    path.write_bytes(data)


def post_date(path):
    if path.suffix == ".mdb":
        with lmdb.open(str(path), subdir=False, lock=False) as env, env.begin(write=True) as txn:
            txn.put(b"format", b"99")
    elif path.name not in IRREPLACEABLE:
        VersionedJsonFile(path, dict, 99).write({"anything": "else"})
    else:
        path.write_text(re.sub(r"(format\W+)\d+", r"\g<1>99", path.read_text(), count=1))


@pytest.fixture
def home(tmp_path, model):
    home, _ = unpack(CURRENT, tmp_path)
    VersionedJsonFile(home / "costs.json", dict).write({"for": cost_key(model)} | asdict(COSTS))
    return home


def read_all(home, model):
    """As a start does, short of running anything."""
    config = load_config(home)
    services = Services(home, config, model)
    services.graph.close()
    OfferStore(home, services.local.heads)
    Membership(home, config, read_keys(home, config), target=None, nursery=None, on_renewed=None)


def test_these_tests_know_every_file_of_a_home(home):
    found = {str(path.relative_to(home)) for path in home.rglob("*") if path.is_file()}
    assert found == {*REBUILT, *IRREPLACEABLE, *TENANT_FILES}


@pytest.mark.parametrize("archive", sorted(FIXTURES.glob("home-*")), ids=lambda path: path.name)
def test_the_home_of_each_release_opens_whole(start_daemon, tmp_path, archive):
    home, expected = unpack(archive, tmp_path)
    daemon = start_daemon(home=home)
    assert (facts_since_first_release if "manifest" in expected else facts)(daemon) == expected
    assert "damaged" not in daemon.log
    for tenant in "default", "kept":
        answer = daemon.chat(QUESTION, gnus={"tenant": tenant, "drafters": ["vtg_lookup"]})
        assert answer["gnus"]["accepted"] > 0


@pytest.mark.parametrize("damage", [truncate, garble])
def test_damaged_files_are_set_aside_and_named_and_the_node_starts(
    start_daemon, home, tmp_path, model, damage
):
    cache = tmp_path / "cache"
    (cache / "models").mkdir(parents=True)
    (cache / "models" / model.path.name).symlink_to(model.path)
    cached = [
        cache / f"fingerprints-{os.getuid()}.json",
        cache / "models" / f"{model.path.stem}.json",
    ]
    for path in cached:  # Written anew, since an earlier release may have made the real cache.
        VersionedJsonFile(path, dict).write(
            VersionedJsonFile(cache_folder() / path.relative_to(cache), dict).read()
        )
    paths = [home / name for name in (*REBUILT, *cached)]
    for path in paths:
        damage(path)
    damaged = [path.read_bytes() for path in paths]
    daemon = start_daemon(home=home, env={"GNUSNODE_CACHE": str(cache)})
    assert daemon.chat("Hello", max_tokens=2)["usage"]["completion_tokens"] == 2
    assert daemon.status()["peer_id"] in (home / "identity.json").read_text()
    named = re.findall(r"damaged file set aside.* file='(.*?)'", daemon.log)
    assert sorted(named) == sorted(map(str, paths))
    assert [path.with_name(path.name + ".damaged").read_bytes() for path in paths] == damaged


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *((name, truncate) for name in IRREPLACEABLE),
        ("identity.json", garble),
        *((name, post_date) for name in (*RECORDS, SHARD, "identity.json", "config.toml")),
    ],
)
async def test_what_cannot_be_rebuilt_or_is_newer_is_refused_and_left_alone(
    home, model, name, damage
):
    damage(path := home / name)
    before = path.read_bytes()
    read = partial(read_all, Home(home), model)
    if name == "kernels.json":
        read = partial(load_model, model.settings, record=path)
    if name == "model.json":
        read = partial(kept_model, Home(home))
    with pytest.raises(GnusError, match=re.escape(str(path))):
        read()
    assert path.read_bytes() == before


def test_a_refusal_ends_the_daemon_with_its_cause_and_no_traceback(home):
    truncate(home / "identity.json")
    run = gnusnode("run", "--home", home, "--model=none")
    assert run.returncode == 1
    assert run.stderr.startswith(f"gnusnode: The identity in {home}/identity.json is damaged.")


def test_a_record_of_the_wrong_shape_is_set_aside(tmp_path):
    (tmp_path / "traffic.json").write_text('{"format": 1, "balance": "much"}')
    assert VersionedJsonFile(tmp_path / "traffic.json", dict[str, int]).read() is None
    assert [path.name for path in tmp_path.iterdir()] == ["traffic.json.damaged"]


def test_a_record_that_was_edited_by_hand_needs_no_checksum(tmp_path):
    (tmp_path / "costs.json").write_text('{"format": 1, "logits_ms": 2}')
    assert VersionedJsonFile(tmp_path / "costs.json", dict).read() == {"logits_ms": 2}
