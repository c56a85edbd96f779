"""`gnusnode teach`, from a file to a running node's answers."""

import filecmp
import json
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from typer.testing import CliRunner

from gnusnode.base.errors import GnusError, first_error
from gnusnode.base.home import Home
from gnusnode.cli.app import app
from gnusnode.cli.commands.teach import _read_served
from gnusnode.inference.model.progress import unreported
from tests.inference.model.checkpoints import converted, write_checkpoint
from tests.support.daemons import gnusnode
from tests.support.examples import chat, json_format, saying, scripted_server, write_lines
from tests.support.operators import run

# Nothing but the examples says which shelf is for what.
RULES, FORMAT = "Name the shelf.", json_format(shelf={"enum": ["north", "south", "west"]})
SHELF_OF = {"apples": "north", "hammers": "south"}


def request(goods):
    return chat(goods, RULES, response_format=FORMAT)


def record(goods):
    return {"shelf": SHELF_OF[goods.split()[1]]}


def deliveries(counts):
    return [f"{count} {thing}" for count in counts for thing in SHELF_OF]


def test_a_running_node_is_taught_a_job_and_its_other_answers_stay(start_daemon, tmp_path):
    node = start_daemon()
    lines = [{"request": request(each), "answer": record(each)} for each in deliveries(range(2, 6))]
    lines += [{"request": request("9 apples")}]
    # These are not trained on, and those that are held back make enough to calibrate on.
    lines += [
        {"request": request(each), "expect": record(each)} for each in deliveries(range(10, 60))
    ]
    file = write_lines(tmp_path / "shelves.jsonl", lines)

    def other():
        return node.chat("Name a river.", max_tokens=4, gnus={"learn": False})["choices"]

    untaught = other()
    with (
        scripted_server(lambda text: saying(record(text))) as (teacher, _),
        ThreadPoolExecutor() as pool,
    ):
        flags = "--teacher", teacher, "--home", node.home
        teaching = pool.submit(gnusnode, "teach", "shelves", file, *flags)
        while wait([teaching], timeout=2).not_done:
            assert other() == untaught
    done = teaching.result()
    assert "Installed shelves, version 1" in done.stdout, done.stdout + done.stderr
    assert "Before:" in done.stdout and "After:  100% wholly right" in done.stdout
    assert done.stderr.index('No example has shelf = "west"') < done.stderr.index("Training")
    assert json.loads((tmp_path / "shelves.labelled.jsonl").read_text())["model_labelled"]

    for unseen in deliveries([70]):
        body = node.chat(request(unseen)["messages"], response_format=FORMAT)
        assert json.loads(body["choices"][0]["message"]["content"]) == record(unseen)
        assert body["gnus"]["specialist"]["name"] == "shelves"
        assert 0.7 < body["gnus"]["confidence"] < 1
    assert other() == untaught
    assert not list(node.home.glob("teaching/*/*"))


def test_only_a_better_version_with_enough_examples_replaces_a_specialist(tmp_path):
    tiny = converted(write_checkpoint(tmp_path / "tiny"))

    def teach(shelf, count):
        lines = [{"request": request(f"{n}"), "answer": {"shelf": shelf}} for n in range(count)]
        file = write_lines(tmp_path / "shelves.jsonl", lines)
        flags = f"--set=model.name={tiny}", "--set=model.threads=1", f"--home={tmp_path / 'home'}"
        return CliRunner().invoke(app, ["teach", "shelves", str(file), *flags])

    assert "version 1" in teach("north", 16).stdout
    assert "Not installed" in teach("north", 16).stdout
    assert "Give the earlier files too" in str(first_error(teach("south", 5).exception))
    assert "version 2" in teach("south", 16).stdout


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
    asked = Home(daemon.home), (), "default", "shelves", tmp_path, unreported
    assert _read_served(*asked).model_path == model_file
    monkeypatch.setenv("GNUSNODE_CACHE", str(tmp_path / "another-user"))
    copied = _read_served(*asked).model_path
    assert copied.parent == tmp_path and filecmp.cmp(copied, model_file, shallow=False)


def test_an_unknown_tenant_is_named_before_any_training(daemon, tmp_path):
    lines = [{"request": request(each), "answer": record(each)} for each in deliveries(range(9))]
    file = write_lines(tmp_path / "shelves.jsonl", lines)
    with pytest.raises(GnusError, match="No tenant 'acne'"):
        run("teach", "shelves", file, "--tenant=acne", "--home", daemon.home)
    assert not (daemon.home / "teaching").exists()
