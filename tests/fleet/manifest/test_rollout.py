"""Real daemons follow the manifest, through the operator's real commands."""

import json
import resource
import shutil

import psutil
import pytest

from gnusnode.base.errors import GnusError
from gnusnode.base.home import Home
from gnusnode.cli.client import call
from tests.support.daemons import eventually
from tests.support.operators import Fleet, all_reach, rollouts, run, setting
from tests.support.specialists import INSTRUCTIONS, idle_head, random_specialist

ORDER = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": "A loaf."}]


@pytest.fixture(scope="module")
def shop(tmp_path_factory, new_home):
    """An office with no model, and a new till that has no model and no internet."""
    with Fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        fleet.office = fleet.start("office")
        shutil.copytree(new_home(), fleet.folder / "till")
        own = {"node.labels": "north", "engine.queue": 7, "tenants.default.keep_feedback": True}
        fleet.till = fleet.start("till", fleet.office, settings=own, new=True, wait=False)
        fleet.order(fleet.office, "model", "smollm2-135m")
        fleet.till.wait()
        yield fleet


def latest(shop):
    return json.loads(shop.order(shop.office, "history", "--json"))["number"]


def settle(shop):
    all_reach(shop.office, latest(shop), 2)


def version_served(shop):
    return (shop.till.chat(ORDER, max_tokens=1)["gnus"].get("specialist") or {}).get("version")


def publish(shop, model, version):
    shop.order(shop.office, "publish", random_specialist(shop.folder, model, version=version))
    eventually(lambda: [each["version"] for each in shop.till.status()["specialists"]] == [version])


def test_a_new_device_fetches_the_model_and_then_serves(shop, model):
    assert shop.till.status()["profile"]["fingerprint"] == model.fingerprint.hex()
    assert shop.till.chat("Hello", max_tokens=1)["model"] == "smollm2-135m"
    assert setting(shop.till, "model.name")["source"] == "manifest"
    assert rollouts(shop.office)["office"]["overridden"] == ["model.name"]


def test_a_staged_setting_lies_beneath_the_devices_own_and_costs_no_connection(shop):
    address = shop.till.address
    shop.order(shop.office, "set", "engine.slots=3", "engine.queue=9", "--label", "north")
    settle(shop)
    assert shop.till.status()["profile"]["slots"] == 3
    assert setting(shop.till, "engine.slots") == {"value": 3, "source": "manifest"}
    own = {"value": 7, "source": "--set", "overrides": "manifest"}
    assert setting(shop.till, "engine.queue") == own
    assert setting(shop.office, "engine.slots")["source"] == "default"
    assert rollouts(shop.office)["office"]["left_out"]
    _, since_it_came = shop.till.log.split("set engine.slots=3")
    assert shop.till.address == address and "peer left" not in since_it_came


def test_a_percentage_is_of_the_devices_that_serve(shop):
    for signer in shop.office, shop.till:
        said = shop.order(signer, "set", "api.max_tokens=9", "--percent=5")
        assert "1 of the 1 " in said and "\n  till\n" in said
        settle(shop)
        assert setting(shop.till, "api.max_tokens")["source"] == "manifest"


def test_a_device_that_cannot_use_a_setting_says_why_and_takes_all_else(shop, model):
    publish(shop, model, 1)
    shop.order(shop.office, "set", "model.stop_tokens=far too many words")
    shop.order(shop.office, "set", "engine.slots=2")
    shop.order(shop.office, "publish", "orders", "--remove")
    eventually(lambda: not shop.till.status()["specialists"])
    eventually(lambda: rollouts(shop.office)["till"]["state"] == "refused")
    assert "model.stop_tokens" in rollouts(shop.office)["till"]["cause"]
    assert (shop.till.status()["profile"]["slots"], version_served(shop)) == (2, None)
    shop.order(shop.office, "unset", "model.stop_tokens")
    settle(shop)


def test_a_rollback_goes_back_past_other_changes_and_needs_no_free_disk(shop, model):
    publish(shop, model, 2)
    good = latest(shop)
    publish(shop, model, 3)
    shop.order(shop.office, "set", "log.level=info")
    for _ in range(2):
        shop.order(shop.office, "rollback")
    settle(shop)
    assert version_served(shop) == 3

    till = psutil.Process(shop.till.process.pid)
    unlimited = till.rlimit(resource.RLIMIT_FSIZE)
    too_small = (shop.folder / "orders-2.gguf").stat().st_size - 1
    till.rlimit(resource.RLIMIT_FSIZE, (too_small, unlimited[1]))
    try:
        for version in 2, 3:
            call(Home(shop.till.home), "specialist/rollback", {"name": "orders"})
            assert version_served(shop) == version
        shop.order(shop.office, "rollback", "--to", good)
        settle(shop)
        assert version_served(shop) == 2
    finally:
        till.rlimit(resource.RLIMIT_FSIZE, unlimited)
    assert setting(shop.till, "log.level")["source"] != "manifest"
    shop.order(shop.office, "publish", "orders", "--remove")
    settle(shop)
    assert version_served(shop) is None


def test_a_device_fetches_only_the_parts_that_it_lacks_and_needs_no_internet(shop, model):
    def fetched_for(**fields):
        before = shop.till.status()["swarm"]["bytes_received"]
        path = random_specialist(shop.folder, model, output_head=idle_head(), **fields)
        shop.order(shop.office, "publish", path)
        settle(shop)
        answer = shop.till.chat(ORDER, model=fields["name"], max_tokens=1)
        assert answer["gnus"]["specialist"]["name"] == fields["name"]
        return (shop.till.status()["swarm"]["bytes_received"] - before) / path.stat().st_size

    assert fetched_for(name="first") > 0.95
    assert fetched_for(name="second", version=2, families=()) < 0.1
    for name in "first", "second":
        shop.order(shop.office, "publish", name, "--remove")
    settle(shop)


def test_publishing_says_when_the_hub_has_the_file(shop, model):
    path, safe = random_specialist(shop.folder, model, version=9), "office has this node's files"
    said = shop.order(shop.till, "publish", path)
    assert safe in said or "Keep this node running: office has" in said
    eventually(lambda: safe in shop.order(shop.till, "history"))
    kept = (shop.office.home / "fleet-files").glob("*/data")
    assert path.read_bytes() in (each.read_bytes() for each in kept if each.stat().st_size < 1e7)
    shop.order(shop.office, "rollback")
    settle(shop)


def test_corrections_reach_the_operator_with_their_origin(shop):
    settle(shop)  # A till that has just got its first model joins anew.
    line = {"messages": [*ORDER, {"role": "assistant", "content": "Zwei Euro, bitte schön."}]}
    shop.till.http.post("/v1/feedback", json=line).raise_for_status()
    (gathered,) = map(json.loads, shop.order(shop.office, "examples").splitlines())
    assert gathered["answer"]["content"] == "Zwei Euro, bitte schön."
    assert (gathered["origin"], gathered["origin_name"]) == (shop.till.status()["peer_id"], "till")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["set", "engine.slot=2"], "Did you mean engine.slots"),
        (["set", "engine.slots=99"], "at most 16"),
        (["set", "verify.dry_runs.pay=true"], "only the device itself"),
        (["set", "vtg.share_after=1"], "only the device itself"),
        (["set", "model.budget_mb=10"], "smollm2-135m takes"),
        (["set", "engine.slots=2", "--percent=5", "--label=a"], "not both"),
        (["set", "engine.slots=2", "--label=North"], "labels are: north"),
        (["rollback", "--to=999"], "takes a number from 1 to"),
        (["unset", "log.level"], "does not set log.level"),
        (["model", __file__], "not a GGUF file"),
        (["publish", "nobody"], "neither a file nor a specialist"),
    ],
)
def test_a_mistake_is_refused_before_it_is_signed(shop, arguments, cause):
    before = shop.order(shop.office, "history")
    with pytest.raises(GnusError, match=cause):
        shop.order(shop.office, *arguments)
    assert shop.order(shop.office, "history") == before


@pytest.mark.parametrize("command", ["rollback", "examples"])
def test_the_swarm_key_is_not_the_operators(shop, command):
    wrong = "--operator-key", shop.folder / "swarm.key"
    with pytest.raises(GnusError, match="not this swarm's operator key"):
        run("fleet", command, "--home", shop.office.home, *wrong)
