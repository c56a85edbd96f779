"""`fleet status` and `fleet forget`, over real daemons."""

import re

import pytest
from typer.testing import CliRunner

from gnusnode.base.errors import GnusError
from gnusnode.cli.app import app
from tests.support.daemons import eventually
from tests.support.operators import Fleet, all_reach, run
from tests.support.specialists import random_specialist

API_KEY = "a-key-of-the-tenant-acme"
COUNT = {"messages": [{"role": "user", "content": "Repeat exactly: one two three four five"}]}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A hub, a canary in the north, and a till that sets the same key itself."""
    with Fleet(tmp_path_factory.mktemp("status")) as fleet:
        (keys := fleet.folder / "acme.keys").write_text(API_KEY)
        hub = {"api.fleet_metrics": True, "tenants.acme.api_key_file": keys}
        fleet.hub = fleet.start("hub", settings=hub)
        north = {"model.name": "smollm2-135m", "node.labels": "north"}
        fleet.canary = fleet.start("canary", fleet.hub, settings=north, wait=False)
        fleet.till = fleet.start("Café", fleet.hub, settings=north | {"api.max_tokens": 99})
        fleet.canary.wait()
        yield fleet


def check(device):
    result = CliRunner().invoke(app, ["fleet", "status", "--check", "--home", str(device.home)])
    return result.exit_code, result.output


def test_a_canary_whose_answers_are_cut_off_is_a_fault_until_the_cause_is_gone(shop):
    eventually(lambda: len(shop.hub.status()["peers"]) == 2)
    shop.order(shop.hub, "set", "api.max_tokens=3", "--label", "north")
    all_reach(shop.hub, 1, 3)
    assert check(shop.hub) == (0, "")
    for device in (shop.canary, shop.till) * 5:
        device.chat(COUNT["messages"], max_tokens=None, stop="five")
    change = "api.max_tokens=3 (label north)"
    fault = f"canary: Its stage does worse than the rest: {change}, 100% cut off against 0%.\n"
    assert check(shop.hub) == (1, fault)
    table = run("fleet", "status", "--home", shop.hub.home).stdout
    assert re.search(rf"canary +online +now .* 1 +{re.escape(change)} +- ", table)
    assert re.search(r"Café +online +now .* 1 +- +api.max_tokens ", table)
    assert re.search(r"north\) +1 +5 +100% +0% +100% +0%\n +the rest +2 +5 +100% +0% +0% ", table)
    metrics = shop.hub.http.get("/metrics").text
    assert re.search(r'fleet_answers\{count="cut_off",device="canary".*\} 5', metrics)
    assert "gnusnode_fleet" not in shop.till.http.get("/metrics").text

    shop.order(shop.hub, "set", "log.level=debug", "engine.slots=2")
    all_reach(shop.hub, 2, 3)
    assert check(shop.hub) == (1, fault)
    shop.order(shop.hub, "set", "api.max_tokens=3")
    all_reach(shop.hub, 3, 3)
    assert check(shop.hub) == (1, "canary: It does worse since a change: 100% cut off or failed.\n")

    shop.order(shop.hub, "unset", "api.max_tokens")
    all_reach(shop.hub, 4, 3)
    assert check(shop.hub) == (0, "")
    assert "canary  all" not in run("fleet", "status", "--home", shop.hub.home).stdout


def test_a_request_that_ends_in_an_error_has_failed(shop):
    for extra in {"gnus": {"deadline_s": 0.001}}, {"gnus": {"specialist": "nobody"}}:
        assert shop.canary.http.post("/v1/chat/completions", json=COUNT | extra).is_error
    listed = shop.hub.http.get("/gnus/v1/fleet").json()["devices"]
    assert [each["answers"]["failed"] for each in listed if each["name"] == "canary"] == [2]


def test_a_staged_specialist_has_figures_of_its_own_which_end_with_its_version(shop, model):
    def publish(version):
        file = random_specialist(shop.folder, model, version=version)
        shop.order(shop.hub, "publish", file, "--label", "north")
        all_reach(shop.hub, 4 + version, 3)

    def table():
        return run("fleet", "status", "--home", shop.hub.home).stdout

    publish(1)
    shop.canary.chat("A loaf.", model="orders", max_tokens=1)
    shop.canary.chat("A loaf.", max_tokens=1)
    assert re.search(r"canary +orders v1 +2 +50% +0% +100% +0% +0 +0 +0", table())
    assert re.search(r"orders v1 \(label north\) +2 +2 +50% ", table())
    as_acme = {"Authorization": f"Bearer {API_KEY}"}
    for path in "/gnus/v1/fleet", "/metrics":
        assert "orders" in shop.hub.http.get(path).text
        assert "orders" not in shop.hub.http.get(path, headers=as_acme).text
    publish(2)
    assert re.search(r"orders v2 \(label north\) +2 +- ", table()) and "100%" not in table()
    assert shop.canary.status()["specialists"][0]["named"] == 0


def test_an_offline_device_fails_the_check_until_it_is_forgotten(shop):
    def forget(*devices):
        return run("fleet", "forget", *devices, "--home", shop.hub.home).stdout

    shop.till.kill()
    eventually(lambda: check(shop.hub) == (1, "Café: It is offline.\n"))
    for other, cause in ("till", "No device is named"), ("12D3x", "peer id"), ("hub", "is online"):
        with pytest.raises(GnusError, match=cause):
            forget("café", other)
    assert check(shop.hub)[0] == 1
    assert "Café" in forget("café") and check(shop.hub) == (0, "")
