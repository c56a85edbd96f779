"""The README's commands work as written, and the manual's links and lists are right."""

import os
import re
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

from gnusnode.inference.model.files import cache
from tests.support.daemons import LOOPBACK

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
RUN = re.compile(r"^gnusnode run\b(.*)$", re.MULTILINE)
EXAMPLE_LINES = 3  # of each JSON file, so that teaching takes seconds
PRELUDE = f'make() {{ command make --dry-run -C {shlex.quote(str(ROOT))} "$@"; }}\n'


def reader_folder(folder, home):
    """A user's folder that is also a small checkout, with `home` as the default home."""
    (folder / ".local/state").mkdir(parents=True)
    (folder / ".local/state/gnusnode").symlink_to(home)
    (folder / "deploy").symlink_to(ROOT / "deploy")
    for name in ".venv", "constraints.txt":
        (folder / name).symlink_to(ROOT / name)
    (folder / "examples").mkdir()
    for path in (ROOT / "examples").iterdir():
        lines = path.read_bytes().splitlines(keepends=True)
        kept = lines[:EXAMPLE_LINES] if path.suffix == ".jsonl" else lines
        (folder / "examples" / path.name).write_bytes(b"".join(kept))
    return folder


def shell(script):
    env = {
        "HOME": str(Path.cwd()),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "GNUSNODE_CACHE": str(cache.cache_folder()),
        "OMP_NUM_THREADS": "1",
        "PIP_NO_INDEX": "1",
        "PIP_DRY_RUN": "1",
    }
    done = subprocess.run(
        ["bash", "-exc", PRELUDE + script], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_command_of_the_readme_runs_in_order_against_a_real_daemon(
    start_daemon, tmp_path_factory, monkeypatch
):
    """`make` only says what it would do. `gnusnode run` replaces the daemon, on loopback."""
    blocks = BLOCK.findall((ROOT / "README.md").read_text())
    assert all(language for language, _ in blocks), "a block of commands starts with ```sh"
    node = start_daemon({"api.max_tokens": 60})
    folder = reader_folder(tmp_path_factory.mktemp("me"), node.home)  # short, for curl's socket
    monkeypatch.chdir(folder)

    printed = ""
    for script in (text for language, text in blocks if language == "sh"):
        first, *rest = RUN.split(script)
        printed += shell(first)
        for flags, commands in zip(rest[::2], rest[1::2], strict=True):
            flags = re.sub(r"/ip4/\S+", LOOPBACK, flags)
            node.stop()
            node = start_daemon({}, *shlex.split(flags, comments=True), home=node.home)
            printed += shell(commands)

    assert re.search(r"\[\w+_lookup:", printed)  # Without colours, --explain labels the tokens.
    assert '"chat.completion"' in printed
    shown = re.findall(r"# (\{.*\})$", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert shown and re.findall(r'^\{"team.*', printed, re.MULTILINE) == shown
    assert "After:" in printed and "wholly right" in printed
    assert f"--bootstrap {node.address}" in printed


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)
    return {*counts, *(f"{slug}-{n}" for slug, count in counts.items() for n in range(1, count))}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_link_between_pages_leads_to_a_file_and_its_heading():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("protocols/*.md")]
    links = [(page, to) for page in pages for to in re.findall(r"\]\((?!http)(.+?)\)", prose(page))]
    assert any("#" in link for _, link in links)
    assert [(page.name, link) for page, link in links if not leads_somewhere(page, link)] == []


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


def test_each_longer_check_is_listed_for_contributors_and_still_imports():
    """The suite never runs them, so nothing else notices when the code moves under them."""
    page = (ROOT / "docs/contributing.md").read_text()
    modules = []
    for folder in "benchmarks", "tests/stress", "tests/system", "tests/fuzz":
        paths = [*ROOT.glob(f"{folder}/*.py"), *ROOT.glob(f"{folder}/*/__main__.py")]
        names = {path.relative_to(ROOT / folder).parts[0].removesuffix(".py") for path in paths}
        table = page.partition(f"| `{folder}/` |")[2].partition("\n\n")[0]
        listed = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|[^|]+", table, re.MULTILINE)))
        assert set(listed) == names, folder
        modules += [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths]
    # In a process of their own, since some set up logging as they load.
    subprocess.run([sys.executable, "-c", IMPORT_ALL, *modules], cwd=ROOT, check=True)


IMPORT_ALL = """
import importlib, sys
for name in sys.argv[1:]:
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:  # Some need a package that the suite does not.
        if error.name.partition(".")[0] in ("gnusnode", "tests", "benchmarks", "scripts"):
            raise
"""
