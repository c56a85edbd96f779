"""`gnusnode teach`, from a file to a running node's answers."""

import filecmp
import json
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from gnusnode.base.errors import GnusError, first_error
from gnusnode.base.home import Home
from gnusnode.cli.app import app
from gnusnode.cli.teaching import TaughtSpecialist
from gnusnode.inference.model.progress import unreported
from gnusnode.teaching import teach as flow
from gnusnode.teaching.specialists.card import read_specialist
from tests.inference.model.checkpoints import converted, write_checkpoint
from tests.support.daemons import gnusnode
from tests.support.examples import chat, json_format, saying, scripted_server, write_lines
from tests.support.operators import Fleet, run

# Nothing but the examples says which shelf is for what.
RULES, FORMAT = "Name the shelf.", json_format(shelf={"enum": ["north", "south", "west"]})
SHELF_OF = {"apples": "north", "hammers": "south"}


def request(goods):
    return chat(goods, RULES, response_format=FORMAT)


def record(goods):
    return {"shelf": SHELF_OF[goods.split()[1]]}


def deliveries(counts):
    return [f"{count} {thing}" for count in counts for thing in SHELF_OF]


def lines_of(shelf, goods):
    return [{"request": request(each), "answer": {"shelf": shelf}} for each in goods]


def write_table(path, rows):
    path.write_text("".join(f"{goods},{shelf}\n" for goods, shelf in [("goods", "shelf"), *rows]))
    return path


STOCK = [(each, record(each)["shelf"]) for each in deliveries(range(2, 14))]


@pytest.fixture
def command(tmp_path):
    """Runs a command on a home with no daemon and a tiny random model."""
    tiny = converted(write_checkpoint(tmp_path / "tiny"))
    flags = f"--set=model.name={tiny}", "--set=model.threads=1", f"--home={tmp_path / 'home'}"

    def invoke(*arguments, lines=None):
        files = [write_lines(tmp_path / "lines.jsonl", lines)] if lines else []
        result = CliRunner().invoke(app, [*map(str, (*arguments, *files)), *flags])
        if result.exception and not first_error(result.exception):
            raise result.exception
        return f"{result.output}{first_error(result.exception) if result.exit_code else ''}"

    invoke.flags, invoke.folder = flags, tmp_path / "home/specialists/default"
    return invoke


def test_a_running_node_is_taught_a_job_and_its_other_answers_stay(start_daemon, tmp_path):
    node = start_daemon()
    taught = deliveries(range(2, 100, 5))
    lines = [{"request": request(each), "answer": record(each)} for each in taught]
    lines += lines_of("west", ["a rope", "two ropes", "old rope", "more rope"])
    lines += [{"request": request("9 apples")}]
    # These are only tested on.
    lines += [
        {"request": request(each), "expect": record(each)} for each in deliveries(range(13, 60, 10))
    ]
    file = write_lines(tmp_path / "shelves.jsonl", lines)

    def other():
        return node.chat("Name a river.", max_tokens=4, gnus={"learn": False})["choices"]

    untaught = other()
    with (
        scripted_server(lambda text: saying(record(text))) as (teacher, _),
        ThreadPoolExecutor() as pool,
    ):
        flags = "--quick", "--teacher", teacher, "--home", node.home
        teaching = pool.submit(gnusnode, "teach", "shelves", file, *flags)
        while wait([teaching], timeout=2).not_done:
            assert other() == untaught
    done = teaching.result()
    assert "Installed shelves, version 1" in done.stdout, done.stdout + done.stderr
    assert "Before:" in done.stdout and "After:  100% wholly right" in done.stdout
    assert done.stderr.index("Too few examples") < done.stderr.index("Reading")
    assert json.loads((tmp_path / "shelves.labelled.jsonl").read_text())["model_labelled"]

    for unseen in deliveries([70]):
        body = node.chat(request(unseen)["messages"], response_format=FORMAT)
        assert json.loads(body["choices"][0]["message"]["content"]) == record(unseen)
        assert body["gnus"]["specialist"]["name"] == "shelves"
        assert body["gnus"]["confidence"] > 0.5
    assert other() == untaught
    assert not list(node.home.glob("teaching/*/*"))


def test_a_table_is_taught_and_then_corrected(start_daemon, tmp_path):
    node = start_daemon({"tenants.default.keep_feedback": "true"})

    def teach(*arguments):
        return run("teach", "stock", *arguments, "--home", node.home)

    def shelf(goods):
        return json.loads(node.chat(goods, model="stock")["choices"][0]["message"]["content"])[
            "shelf"
        ]

    def correct(goods, shelf, model="stock", field="shelf"):
        line = {"request": chat(goods, model=model), "answer": {field: shelf}}
        return node.http.post("/v1/feedback", json=line).json()

    teach(write_table(tmp_path / "stock.csv", STOCK), "--input=goods", "--quick")
    assert (shelf("40 apples"), shelf("5 rotten apples")) == ("north", "north")
    correct("5 rotten apples", "north")
    assert correct("5 rotten apples", "South") == {"object": "feedback", "kept": True}
    assert "no specialist named 'stok'" in correct("40 apples", "south", model="stok")["warning"]
    assert "no field 'rack'" in correct("40 apples", "south", field="rack")["error"]["message"]
    done = teach("--feedback")
    assert "no known specialist: 1." in done.stderr and "'40 apples'" in done.stderr
    assert (
        "Added: 1." in done.stdout
        and "After:  100%" in done.stdout
        and "Warning" not in done.stderr
    )
    assert [*map(shelf, ["5 rotten apples", "the 5 rotten apples", "40 apples"])] == [
        "south",
        "south",
        "north",
    ]

    # A later answer wins, with a new label too, and the kept correction does not undo it.
    teach(write_table(tmp_path / "more.csv", [("5 rotten apples", "bin")]), "--add")
    with pytest.raises(GnusError, match="no new correction"):
        teach("--feedback")
    assert (shelf("5 rotten apples"), shelf("7 hammers")) == ("bin", "south")

    # A posted label may be new too. What is not learned is named, and tried again.
    correct("a rope", "hook")
    correct("9 nails", "suoth")
    assert "'9 nails'" in teach("--feedback").stderr and shelf("a rope") == "hook"
    with pytest.RaisesGroup(pytest.RaisesExc(GnusError, match="No example can be learned")):
        teach("--feedback")

    kept = list(node.home.glob("specialists/default/stock.taught/*"))
    assert len(kept) == 5  # the examples of four versions, and their features
    assert not any(each.stat().st_mode & 0o077 for each in kept)
    said = run("specialist", "remove", "stock", "--home", node.home).stderr
    assert "again: 3." in said and "feedback/default" in said
    assert not list(node.home.glob("specialists/default/*"))


def test_only_a_better_version_with_enough_examples_replaces_a_specialist(command):
    def teach(shelf, count):
        return command("teach", "shelves", "--quick", lines=lines_of(shelf, map(str, range(count))))

    assert "version 1" in teach("north", 16)
    again = teach("north", 16)
    assert "Not installed" in again and "Reading the examples" not in again
    assert "Give the earlier files too" in teach("south", 5)
    assert "version 2" in teach("south", 16)
    assert "version 3" in teach("south", 20)  # as good, and from more examples


def test_one_answer_that_swamps_the_others_is_warned_of_and_scored(command):
    lines = lines_of("west", map(str, range(61))) + lines_of("south", ["a", "b", "c"])
    said = command("teach", "shelves", "--quick", lines=lines)
    assert "Commonest answer: " in said and "Warning: always giving the commonest" in said


def test_another_specialists_examples_are_left_to_it(command):
    faults = [{"request": chat(f"{n}", "Report the fault."), "answer": "Noted"} for n in range(9)]
    assert "version 1" in command("teach", "faults", "--quick", lines=faults)
    strays = [faults[0], lines_of("south", ["x"])[0] | {"specialist": "returns"}]
    said = command(
        "teach", "shelves", "--quick", lines=lines_of("west", map(str, range(16))) + strays
    )
    assert "other specialists' examples: 2" in said
    card, _ = read_specialist(command.folder / "shelves.gguf")
    assert (len(card.families), card.report["examples"]) == (1, 16)
    assert "another specialist's" in command("teach", "shelves", "--add", lines=faults)


def test_a_job_that_is_only_nearly_anothers_is_installed_as_its_own(command):
    def teach(name, shop, strays=()):
        rules = f"You take orders at {shop}."
        lines = [{"request": chat(f"{n}", rules), "answer": "Noted"} for n in range(9)]
        return command("teach", name, "--quick", lines=[*lines, *strays])

    assert "by the bare model" in teach("cafe", "Cafe Luna")
    said = teach("hotel", "Hotel Adler", lines_of("west", "a"))
    assert "by cafe v1" in said and "Installed hotel, version 1" in said, said
    card, _ = read_specialist(command.folder / "hotel.gguf")
    assert (len(card.families), card.report["examples"]) == (2, 10)


def test_adding_never_forgets_and_a_rollback_restores_the_examples(command):
    def add(goods):
        return command("teach", "shelves", "--add", lines=lines_of("south", goods))

    def count():
        return read_specialist(command.folder / "shelves.gguf")[0].report["examples"]

    assert "no specialist shelves" in add(["a"])
    command("teach", "shelves", "--quick", lines=lines_of("west", map(str, range(16))))
    assert "Earlier answers replaced: 1." in add(["a", "b", "3"])
    assert "all of these already" in add(["a", "b", "3"])
    assert count() == 18
    command("specialist", "rollback", "shelves")
    add(["c"])
    assert count() == 17
    assert "No example can be" in command("teach", "shelves", "--add", lines=lines_of("up", "d"))
    for path in command.folder.glob("*.taught/*.gz"):
        path.write_bytes(path.read_bytes()[:-9])
    assert "would forget them" in add(["e"]) and count() == 17


def test_a_mistyped_label_is_named_and_a_damaged_file_is_taught_anew(command, tmp_path):
    def teach(rows, *flags):
        return command("teach", "stock", write_table(tmp_path / "t.csv", rows), *flags)

    said = teach([*STOCK, ("figs", "nroth")], "--input=goods", "--quick")
    assert "'nroth' in `shelf` a slip for 'north'" in said
    said = teach([("nails", "suoth"), ("rope", "hook")], "--add")
    assert "'suoth' in `shelf` a slip for 'south'" in said and "Added: 1." in said
    (command.folder / "stock.gguf").write_bytes(b"damaged")
    assert "Installed stock" in command("teach", "stock", "--quick")
    card, _ = read_specialist(command.folder / "stock.gguf")
    assert card.job.schema["properties"]["shelf"]["enum"] == ["north", "nroth", "south", "hook"]


def test_an_adapter_follows_the_head_and_outlasts_a_correction_that_needs_no_torch(
    command, tmp_path, monkeypatch
):
    command("teach", "shelves", "--quick", lines=lines_of("north", map(str, range(16))))
    # On random weights no stage is really the better one.
    monkeypatch.setattr(flow, "_adapter_may_help", lambda run, score: True)
    monkeypatch.setattr(
        flow, "is_better", lambda one, other, margin=0: one.right.right >= other.right.right
    )
    said = command("teach", "shelves", lines=lines_of("west", map(str, range(16))))
    assert said.index("Output head: ") < said.index("version 2. ") < said.index("Adapter: ")
    assert "version 2, with an adapter" in said
    assert read_specialist(command.folder / "shelves.previous.gguf")[0].version == 1

    _, trained = read_specialist(command.folder / "shelves.gguf")
    file = write_lines(tmp_path / "more.jsonl", lines_of("south", ["spades"]))
    no_torch = "import sys; sys.modules['torch'] = None; from gnusnode.cli.main import main; main()"
    arguments = sys.executable, "-c", no_torch, "teach", "shelves", file, "--add", *command.flags
    done = subprocess.run(arguments, capture_output=True, text=True, check=False)
    assert "After:  100%" in done.stdout, done.stdout + done.stderr
    card, kept = read_specialist(command.folder / "shelves.gguf")
    assert card.version == 3
    np.testing.assert_equal(kept.tensors, trained.tensors)


def test_a_node_with_no_model_teaches_on_the_fleets_and_publishes(tmp_path, model):
    file = write_table(tmp_path / "stock.csv", STOCK)
    with Fleet(tmp_path) as fleet:
        office = fleet.start("office")
        arguments = "teach", "stock", file, "--input=goods", "--quick", "--home", office.home
        with pytest.raises(GnusError, match="runs no model"):
            run(*arguments)
        fleet.order(office, "model", "smollm2-135m")
        run(*arguments)
        assert "publish stock v1" in fleet.order(office, "publish", "stock")
    card, _ = read_specialist(office.home / "specialists/default/stock.gguf")
    assert card.model == model.fingerprint.hex()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["../up"], "letters, digits"), (["shelves"], "Too few examples")],
)
def test_a_mistake_is_named_before_anything_is_loaded(tmp_path, arguments, cause):
    file = write_lines(tmp_path / "one.jsonl", [{"request": request("figs"), "answer": "north"}])
    failed = gnusnode("teach", *arguments, file, "--home", tmp_path / "home")
    assert failed.returncode and cause in failed.stderr and "Traceback" not in failed.stderr
    assert not (tmp_path / "home").exists()


def test_a_model_that_only_the_service_can_read_comes_through_its_socket(
    daemon, model_file, tmp_path, monkeypatch
):
    specialist = TaughtSpecialist(Home(tmp_path), "default", "shelves")
    (tmp_path / "gnusnode.sock").symlink_to(Home(daemon.home).socket)
    with specialist.teaching(math.inf, unreported) as teaching:
        assert Path(teaching.served.settings.name) == model_file
    monkeypatch.setattr("gnusnode.cli.teaching.cache.find", lambda name: None)
    with specialist.teaching(math.inf, unreported) as teaching:
        copied = Path(teaching.served.settings.name)
        assert copied.is_relative_to(tmp_path) and filecmp.cmp(copied, model_file, shallow=False)


def test_an_unknown_tenant_is_named_before_any_training(daemon, tmp_path):
    lines = [{"request": request(each), "answer": record(each)} for each in deliveries(range(9))]
    file = write_lines(tmp_path / "shelves.jsonl", lines)
    with pytest.raises(GnusError, match="No tenant 'acne'"):
        run("teach", "shelves", file, "--tenant=acne", "--home", daemon.home)
    assert not (daemon.home / "teaching").exists()
