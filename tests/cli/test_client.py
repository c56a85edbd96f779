"""What holds for every command: which home it acts on, what it leaves alone, how files travel."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from gnusnode.base.errors import GnusError
from gnusnode.base.home import Home
from gnusnode.cli import client
from gnusnode.inference.vtg.export import MAX_ARCHIVE_BYTES
from tests.inference.model.checkpoints import converted, write_checkpoint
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


@pytest.mark.parametrize("command", ["config", "specialist list", "vtg stats"])
def test_a_command_that_reads_makes_no_home(tmp_path, command):
    for home in tmp_path, tmp_path / "absent":
        run(*command.split(), "--home", home)
    assert not list(tmp_path.iterdir())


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
    (tmp_path / "out").write_text("earlier")
    with pytest.raises(GnusError, match="no specialist 'nobody'"):
        run("specialist", "export", "nobody", tmp_path / "out", "--home", daemon.home)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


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
