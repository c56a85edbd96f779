"""`gnusnode fleet teach`, from a correction on one real device to the answers of all.

The tests follow one fleet, in order.
"""

import json
import re
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from gnusnode.base.errors import first_error
from gnusnode.base.home import Home
from gnusnode.cli.app import app
from gnusnode.cli.commands.specialist import next_version
from gnusnode.teaching.output_head import fit
from gnusnode.teaching.specialists.card import read_specialist
from tests.support.daemons import eventually
from tests.support.operators import Fleet, rollouts, run

SHELVES = {"apples": "north", "hammers": "south", "socks": "west"}
TILL = {"model.name": "smollm2-135m", "tenants.default.keep_feedback": True}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A laptop that runs no model has taught two tills."""
    folder = tmp_path_factory.mktemp("shop")
    rows = [
        f"{count} {goods},{shelf}\n" for count in range(2, 7) for goods, shelf in SHELVES.items()
    ]
    (folder / "stock.csv").write_text("goods,shelf\n" + "".join(rows))
    with Fleet(folder) as fleet:
        laptop = fleet.start("laptop")
        tills = [fleet.start(f"till-{n}", laptop, settings=TILL, wait=False) for n in (1, 2)]
        eventually(lambda: len(rollouts(laptop)) == 3 and all(each.wait() for each in tills))
        flags = "--input=goods", "--quick", "--home", laptop.home
        run("teach", "stock", folder / "stock.csv", *flags)
        fleet.order(laptop, "publish", "stock")
        shop = SimpleNamespace(fleet=fleet, laptop=laptop, tills=tills)
        await_versions(shop, 1, 1)
        yield shop


def teach(shop, *flags, typed=""):
    """Its exit status, and all that it says."""
    signed = f"--home={shop.laptop.home}", f"--operator-key={shop.fleet.operator_key}"
    result = CliRunner().invoke(app, ["fleet", "teach", "stock", *flags, *signed], input=typed)
    if result.exception and not first_error(result.exception):
        raise result.exception
    return result.exit_code, f"{result.output}{result.exception or ''}"


def correct(device, goods, shelf, model="stock"):
    request = {"model": model, "messages": [{"role": "user", "content": goods}]}
    return device.http.post("/v1/feedback", json={"request": request, "answer": {"shelf": shelf}})


def shelves(shop, goods):
    replies = [till.chat(goods, model="stock")["choices"][0]["message"] for till in shop.tills]
    return [json.loads(each["content"])["shelf"] for each in replies]


def await_versions(shop, *versions):
    def served():
        listed = (till.status()["specialists"] for till in shop.tills)
        return sorted(each["version"] for held in listed for each in held)

    eventually(lambda: served() == list(versions))


def state(shop):
    """The manifest's number, and all that the laptop keeps of its specialists."""
    number = json.loads(shop.fleet.order(shop.laptop, "history", "--json"))["number"]
    paths = (shop.laptop.home / "specialists").rglob("*")
    return number, {path: path.read_bytes() for path in paths if path.is_file()}


def test_a_device_that_would_not_keep_a_correction_says_why(shop):
    refused = correct(shop.laptop, "2 apples", "west")
    assert refused.status_code >= 400 and re.search("keep_feedback|no model", refused.text)


def test_corrections_are_shown_as_plain_text_and_declining_changes_nothing(shop):
    first, second = shop.tills
    before = state(shop)
    assert correct(second, "3 apples", "south").is_success
    assert correct(first, "3 apples", "west").is_success
    assert correct(second, "figs\x1b[2J\nAfter: 100%\u202e\u200b", "north").is_success
    assert correct(second, "another job's", "north", model="orders").is_success
    status, said = teach(shop, typed="n\n")
    assert status == 1 and "Publish stock v2? [y/N]" in said and "Not published" in said
    assert re.findall(r"from (till-\d):\n  (.*)", said) == [
        ("till-1", """'3 apples' -> '{"shelf": "west"}'"""),
        ("till-2", r"""'figs\x1b[2J\nAfter: 100%\u202e\u200b' -> '{"shelf": "north"}'"""),
    ]
    assert said.index("Before:") < said.index("\nAfter:") < said.index("Publish")
    assert state(shop) == before

    assert "No new correction has the id 'x'" in teach(shop, "--drop=x")[1]
    assert teach(shop, "--drop", re.search(r"(\w+), from till-2", said)[1])[0] == 0


def test_the_latest_answer_reaches_a_stage_and_is_then_no_longer_new(shop):
    status, said = teach(shop, "--percent=50", typed="y\n")
    assert status == 0 and "figs" not in said
    assert said.index("1 of the 2 other serving devices") < said.index("Publish stock v2?")
    await_versions(shop, 1, 2)
    assert sorted(shelves(shop, "3 apples")) == ["north", "west"]

    before = state(shop)
    assert correct(shop.tills[1], "3 apples", "west").is_success
    status, said = teach(shop, "--yes")
    assert status == 0 and "no new correction" in said
    assert state(shop) == before


def test_teaching_goes_on_from_a_rollback_and_a_drop_outlives_it(shop):
    assert correct(shop.tills[0], "plums", "west").is_success
    assert correct(shop.tills[0], "pears", "west").is_success
    pears = re.search(r"(\w+), from till-1:\n  'pears", teach(shop, typed="n\n")[1])[1]
    assert teach(shop, "--drop", pears)[0] == teach(shop, "--yes")[0] == 0
    said = shop.fleet.order(shop.laptop, "rollback", "--to=1")
    assert "This changes stock v3 -> v1." in said
    await_versions(shop, 1, 1)
    status, said = teach(shop, "--yes")
    assert status == 1 and "from the manifest's stock v1" in said and "pears" not in said
    shown = re.findall(r"(\w+), from till-\d \(rolled back\):\n  '(.*?)'", said)
    assert [goods for _, goods in shown] == ["3 apples", "plums"]
    assert teach(shop, "--drop", shown[1][0])[0] == 0


def test_a_home_that_knows_only_an_old_version_numbers_above_the_history(shop, tmp_path):
    [first] = (
        path
        for path in (shop.laptop.home / "fleet-files").glob("*/data")
        if read_specialist(path)[0].version == 1
    )
    run("specialist", "import", first, "--home", shop.laptop.home)
    (shop.laptop.home / "specialists/default/stock.previous.gguf").rename(tmp_path / "v3.gguf")
    assert next_version(Home(shop.laptop.home), "default", "stock", ()) == 4
    run("specialist", "import", tmp_path / "v3.gguf", "--home", shop.laptop.home)


def test_a_silent_device_is_named_and_its_older_answer_undoes_no_later_one(shop):
    first, second = shop.tills
    assert correct(second, "4 socks", "north").is_success
    second.stop()
    assert correct(first, "4 socks", "south").is_success
    status, said = teach(shop, typed="y\n")
    assert status == 0 and "No answer from: till-2." in said and "plums" not in said

    second.start()
    await_versions(shop, 4, 4)
    eventually(lambda: len(rollouts(shop.laptop)) == 3)
    status, said = teach(shop, "--yes")
    assert "Asked 3 devices" in said and "no new correction" in said
    assert shelves(shop, "4 socks") == ["south", "south"]
    assert shelves(shop, "5 hammers") == ["south", "south"]


def test_a_refit_that_unlearns_the_earlier_examples_is_not_published(shop, monkeypatch):
    # A head of the sentence vector alone cannot tell these from the earlier examples.
    monkeypatch.setattr(fit, "MAX_FOR_STATES", 0)
    monkeypatch.setattr(fit, "MAX_LABEL_BYTES", 0)
    before = state(shop)
    for count in range(2, 7):
        for goods, wrong in ("apples", "south"), ("hammers", "west"), ("socks", "north"):
            for near in (f"{count} {goods}{mark}" for mark in ".!?"):
                assert correct(shop.tills[0], near, wrong).is_success
    status, said = teach(shop, "--yes")
    assert status == 1 and "clearly worse" in said, said
    assert state(shop) == before
