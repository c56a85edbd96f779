"""What holds for every command: which home it acts on, what it leaves alone, how files travel."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
from typer.testing import CliRunner

from gnusnode.base.errors import GnusError
from gnusnode.base.home import Home
from gnusnode.cli import client
from gnusnode.cli.app import app
from gnusnode.inference.vtg.export import MAX_ARCHIVE_BYTES
from tests.inference.model.checkpoints import converted, write_checkpoint
from tests.support.daemons import eventually
from tests.support.examples import chat, write_lines
from tests.support.homes import FIXTURES, unpack
from tests.support.operators import run

EXPORTS = [
    "vtg export --tenant=kept",
    "specialist export --tenant=kept orders",
    "feedback export --tenant=kept",
]


@pytest.fixture
def home(tmp_path, model):
    """One with a graph, a specialist and a correction, and no daemon."""
    return unpack(FIXTURES / "home-0.2.0.tar.gz", tmp_path)[0]


def contents(folder):
    paths = folder.rglob("*")
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


@pytest.mark.parametrize(
    "command",
    [
        "ask Hello",
        "config",
        "feedback export out",
        "reset",
        "specialist export orders out",
        "specialist import file",
        "specialist list",
        "specialist remove orders",
        "specialist rollback orders",
        "teach orders file",
        "train",
        "vtg export out",
        "vtg forget default",
        "vtg import file",
        "vtg stats",
    ],
)
def test_a_stopped_service_is_not_mistaken_for_ones_own_home(tmp_path, monkeypatch, command):
    monkeypatch.setattr(client, "SYSTEM_HOME", tmp_path)
    monkeypatch.setattr(client, "SYSTEM_SOCKET", tmp_path / "run" / "gnusnode.sock")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("GNUSNODE_HOME", "")
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "file", [{"request": chat(f"{n}"), "answer": "yes"} for n in range(20)])
    (tmp_path / "gnusnode" / "heads" / "default").mkdir(parents=True)
    before = contents(tmp_path)
    with pytest.raises(GnusError, match=r"system service.*GNUSNODE_HOME="):
        run(*command.split())
    assert contents(tmp_path) == before


@pytest.mark.parametrize("command", ["config", "doctor", "specialist list", "vtg stats", *EXPORTS])
def test_a_command_that_reads_changes_nothing_and_loads_no_model(
    home, tmp_path, monkeypatch, command
):
    monkeypatch.setattr("gnusnode.inference.model.loading.open_context", None)
    for name in "rollout.json", "vtg/shard.mdb":
        (home / name).write_text("damaged")
    for name in "private.key", "model.json":
        (home / name).unlink()
    before = contents(home)
    run(*command.split(), *[tmp_path / "out"] * (command in EXPORTS), "--home", home)
    assert contents(home) == before


def test_a_command_that_reads_makes_no_home(tmp_path):
    for command in "config", "specialist list", "vtg stats":
        run(*command.split(), "--home", tmp_path)
    run("config", "--home", tmp_path / "absent")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "command",
    [
        *(f"{export} out" for export in EXPORTS),
        *("specialist list", "specialist remove orders", "specialist rollback orders", "reset"),
        *("vtg stats", "vtg import notes", "vtg forget default", "vtg refill default"),
    ],
)
def test_a_mistyped_home_is_named_and_not_made(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").touch()
    for home in tmp_path / "absent", tmp_path:
        with pytest.raises(GnusError, match=f"no home at {home}"):
            run(*command.split(), "--home", home)
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]


@pytest.mark.parametrize(
    "command",
    [
        "vtg forget default --tenant kept",
        "vtg forget --tenant default --tenant kept",
        "ask Hello --model a --set model.name=b",
        "run --model a --set model.name=b",
        "eval file --model a --set model.name=b",
    ],
)
def test_one_thing_given_in_two_ways_is_a_usage_error(tmp_path, command):
    assert CliRunner().invoke(app, [*command.split(), f"--home={tmp_path}"]).exit_code == 2
    assert not list(tmp_path.iterdir())


def test_an_export_replaces_only_an_earlier_one_of_its_kind(home, tmp_path):
    own = {command: tmp_path / command.split()[0] for command in EXPORTS}
    for command, file in own.items():
        run(*command.split(), file, "--home", home)
    files = [*own.values(), home / "private.key", next(home.glob("specialists/kept/*.gguf"))]
    for command, file in product(EXPORTS, files):
        if file == own[command] and not command.startswith("feedback"):
            assert "Wrote" in run(*command.split(), file, "--home", home).stdout
            continue
        before = file.read_bytes()
        with pytest.raises(GnusError, match="exists"):
            run(*command.split(), file, "--home", home)
        assert file.read_bytes() == before


@pytest.mark.parametrize(
    ("command", "name"), [*zip(EXPORTS, ["/dev/stdout", "-", "/dev/fd/1"], strict=True)]
)
def test_an_export_to_standard_output_adds_to_what_that_holds(home, tmp_path, command, name):
    run(*command.split(), tmp_path / "whole", "--home", home)
    (log := tmp_path / "log").write_bytes(b"earlier")
    words = [sys.executable, "-m", "gnusnode", *command.split(), name, "--home", home]
    with log.open("ab") as output:
        subprocess.run(words, stdout=output, cwd=tmp_path, check=True)
    assert log.read_bytes().startswith(b"earlier")
    assert log.stat().st_size == len(b"earlier") + (tmp_path / "whole").stat().st_size


def test_a_forget_that_fails_says_what_is_left(home, monkeypatch):
    def refuse(folder):
        raise PermissionError(13, "Permission denied", "corrections-00000001.jsonl")

    monkeypatch.setattr("shutil.rmtree", refuse)  # No mode keeps root out.
    said = f"Cannot erase {home}/feedback/kept.*Erased: nothing.*graph, specialists/kept"
    with pytest.raises(GnusError, match=said):
        run("vtg", "forget", "kept", "--home", home)


def test_with_no_daemon_a_specialist_still_answers_greedily(home):
    def answer(**fields):
        messages, chunks = [{"role": "user", "content": "Invent a name for a cat."}], []
        body = {"model": "orders", "messages": messages, "max_tokens": 16, "stream": True}
        client.chat(Home(home), body | fields, chunks.append, ["api.tenant=kept"])
        return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)

    assert answer() == answer(temperature=0) != ""


def test_with_no_daemon_the_list_still_names_a_specialist_of_another_model(home, tmp_path):
    assert "orders" in run("specialist", "list", "--home", home).stdout
    tiny = converted(write_checkpoint(tmp_path / "tiny"))
    listed = run("specialist", "list", "--home", home, f"--set=model.name={tiny}").stdout
    assert "Refused: orders was taught on another model" in listed


@pytest.mark.parametrize("command", EXPORTS)
def test_an_export_touches_only_its_file_and_keeps_a_pipe_or_a_link(home, tmp_path, command):
    def export(name):
        run(*command.split(), folder / name, "--home", home)

    (folder := tmp_path / "exports").mkdir()
    (folder / "file.new").write_text("mine")
    export("file")
    size = (folder / "file").stat().st_size
    assert size and (folder / "file.new").read_text() == "mine"

    (folder / "link").symlink_to("target")
    export("link")
    assert (folder / "link").is_symlink() and (folder / "target").stat().st_size == size

    os.mkfifo(folder / "pipe")
    with ThreadPoolExecutor() as pool:
        reading = pool.submit((folder / "pipe").read_bytes)
        export("pipe")
    assert len(reading.result()) == size and (folder / "pipe").is_fifo()
    assert len(list(folder.iterdir())) == 5


def test_a_graph_goes_from_standard_output_to_standard_input(daemon):
    def vtg(*words, **options):
        command = [sys.executable, "-m", "gnusnode", "vtg", *words, "--home", daemon.home]
        return subprocess.run(command, capture_output=True, check=True, **options).stdout

    assert b"Imported" in vtg("import", "/dev/stdin", input=vtg("export", "/dev/stdout"))


def test_a_download_that_fails_leaves_the_earlier_file(daemon, tmp_path):
    run("vtg", "export", tmp_path / "graph", "--home", daemon.home)
    earlier = (tmp_path / "graph").read_bytes()
    with pytest.raises(GnusError, match="nobody"):
        run("vtg", "export", tmp_path / "graph", "--tenant=nobody", "--home", daemon.home)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [earlier]


@pytest.mark.parametrize(
    ("size", "cause"), [(5_000_000, "not from `gnusnode"), (50 * MAX_ARCHIVE_BYTES, "may have")]
)
def test_an_upload_is_bounded_by_its_command_and_not_as_a_request(daemon, tmp_path, size, cause):
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(size)
    with pytest.raises(GnusError, match=cause):
        run("vtg", "import", tmp_path / "sparse", "--home", daemon.home)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("vtg/import", {"upload": "text"}),
        ("vtg/forget", {"tenant": "default", "refill": "no"}),
        ("specialist/remove", {}),
        ("policy/pin", {"policy": 7}),
        ("heads/journal", {"role": "poet"}),
    ],
)
def test_an_argument_of_the_wrong_type_is_refused(daemon, name, arguments):
    with pytest.raises(GnusError, match="The arguments are wrong"):
        client.call(Home(daemon.home), name, arguments)


def test_a_command_waits_for_a_node_that_is_starting(start_daemon):
    node = start_daemon(wait=False)
    eventually(node.socket.exists)
    assert client.call(Home(node.home), "specialist/list")["model"]["template"]
