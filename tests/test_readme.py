import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_readmes_examples_run_against_a_real_daemon(daemon, tmp_path):
    state = tmp_path / ".local/state"
    state.mkdir(parents=True)
    (state / "gnusnode").symlink_to(daemon.home)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL))
    run = subprocess.run(
        ["bash", "-ec", script],
        env={"HOME": tmp_path, "PATH": path},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert re.search(r"\[\w+_lookup:", run.stdout)  # Without colours, --explain labels the tokens.
    assert daemon.status()["peer_id"] in run.stdout
    assert '"chat.completion"' in run.stdout


def test_every_link_between_pages_leads_to_a_file():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("protocols/*.md")]
    links = [
        page.parent / target
        for page in pages
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
