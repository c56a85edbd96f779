import sys
from pathlib import Path

import pytest
import trio

from gnusnode.inference.verifiers.command_runner import CommandRunner
from gnusnode.inference.verifiers.settings import VerifySettings


def python(source):
    return (sys.executable, "-I", "-S", "-c", source)


async def run(command, text="", **settings):
    return await CommandRunner(VerifySettings(**settings)).run("The check", command, text)


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


async def test_text_is_data_and_never_a_command(tmp_path):
    text = f"$(touch {tmp_path}/a); `touch {tmp_path}/b` {{file}}"
    found = await run(python("import sys; sys.exit(sys.stdin.read())"), text)
    assert found.detail == f"The check failed with status 1. {text}"
    assert not list(tmp_path.iterdir())


async def test_it_starts_in_an_empty_folder_with_none_of_the_nodes_variables(monkeypatch):
    monkeypatch.setenv("NODE_SECRET", "1")
    source = "import os, sys; sys.exit(bool(os.listdir()) or 'NODE_SECRET' in os.environ)"
    assert (await run((*python(source), "{file}.c"))).ok


async def test_a_program_that_reads_no_input_gets_a_file_that_is_then_removed(tmp_path):
    source = f"import sys; open('{tmp_path}/path', 'w').write(sys.argv[1]); "
    source += "sys.exit(sys.argv[1] + ': ' + open(sys.argv[1]).read())"
    found = await run((*python(source), "{file}.c"), "int x;")
    assert found.detail.endswith(" answer.c: int x;")
    assert not await trio.Path((tmp_path / "path").read_text()).parent.exists()


@pytest.mark.parametrize(
    ("command", "settings", "said"),
    [
        (("sleep", "60"), {"command_timeout_s": 0.2}, "took over 0.2 s"),
        (("yes",), {}, "wrote over 65536 bytes"),
        (python("bytearray(200_000_000)"), {"command_memory_mb": 64}, "MemoryError"),
        (("no-such-program",), {}, "Not checked: cannot run The check: no-such-program"),
    ],
)
async def test_a_command_beyond_its_limits_fails_with_the_cause(command, settings, said):
    found = await run(command, **settings)
    assert not found.ok and said in found.detail


async def test_what_a_command_leaves_running_is_ended(tmp_path):
    assert (await run(("sh", "-c", f"sleep 60 & echo $! > {tmp_path}/pid"))).ok
    with trio.fail_after(20):
        while alive((tmp_path / "pid").read_text().strip()):  # noqa: ASYNC110
            await trio.sleep(0.01)
