"""The status page of a real daemon in Chromium: `python -m tests.system.dashboard [FOLDER]`.

Needs Debian's chromium, and `pip install playwright`. It leaves pictures of the page at desktop and
phone width in FOLDER.
"""

import argparse
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from tests.support.daemons import LOOPBACK, Daemon, eventually
from tests.support.http_clients import MUSIC, WEATHER, json_schema

MARKUP = '<img src="x" onerror="document.title = 1">'
CODE = "Write a Python function that {} two numbers."
ORDER = {
    "type": "object",
    "properties": {"item": {"type": "string"}, "quantity": {"type": "integer"}},
    "required": ["item", "quantity"],
}


def work(daemon):
    for number, item in enumerate(("lamps", "chairs", "kettles", "spoons", "ladders", "mops"), 2):
        daemon.chat(f"Order {number} {item}.", response_format=json_schema(ORDER))
        daemon.chat(f"Play jazz, track {number}.", tools=[WEATHER, MUSIC], tool_choice="required")
    for verb in "adds", "subtracts", "divides", "averages":
        daemon.chat(CODE.format(verb), max_tokens=96)


@contextmanager
def dashboard(daemon):
    command = [sys.executable, "-m", "gnusnode", "dashboard", "--no-browser", "--home", daemon.home]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


def ask(page, prompt):
    page.get_by_label("Ask the model").fill(prompt)
    page.get_by_role("button", name="Ask").click()
    expect(page.locator("#legend")).to_contain_text("passes", timeout=120_000)


def look(page, link, daemon, peer, folder):
    problems, addresses = [], []
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: addresses.append(request.url))
    page.goto(link)
    expect(page.locator("#drafters")).to_contain_text("schema_rule")
    expect(page.locator("#peers")).to_contain_text(peer.status()["peer_id"][-8:])

    ask(page, f"Repeat this HTML exactly: {MARKUP}")
    expect(page.locator("#answer")).to_contain_text("<img")
    assert page.locator("img").count() == 0 and page.title() == "gnusnode"

    ask(page, CODE.format("multiplies"))
    assert page.locator("#answer [data-drafter]").count() > 0
    expect(page.locator("#policy svg")).to_be_visible(timeout=120_000)
    for name, width, scheme in ("desktop", 1100, "light"), ("phone", 375, "dark"):
        page.set_viewport_size({"width": width, "height": 700})
        page.emulate_media(color_scheme=scheme)
        page.wait_for_timeout(2500)  # the next refresh redraws the chart at this width
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.screenshot(path=folder / f"{name}.png", full_page=True)
    assert not problems, problems
    assert all(address.startswith(link.rpartition("/")[0] + "/") for address in addresses)

    daemon.stop()
    expect(page.locator("#state")).to_contain_text("cannot be reached", timeout=10_000)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("build/dashboard"))
    parser.add_argument("--model", default="smollm2-135m")
    arguments = parser.parse_args()
    chromium = shutil.which("chromium") or sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        key = Path(scratch) / "swarm.key"
        key.write_text(secrets.token_hex(32))
        settings = {"model.name": arguments.model, "swarm.key_file": key}
        eager = settings | {"policy.generation_s": 2, "policy.cpu_share": 0.5}
        with (
            Daemon(key.with_name("a"), eager, "--listen", LOOPBACK) as daemon,
            Daemon(
                key.with_name("b"), settings | {"model.name": "none"}, "--bootstrap", daemon.address
            ) as peer,
            dashboard(daemon) as link,
        ):
            work(daemon)
            eventually(lambda: daemon.status()["peers"])
            # Chromium's sandbox refuses to run as root, which is usual in containers.
            browser = playwright.chromium.launch(
                executable_path=chromium, chromium_sandbox=os.geteuid() != 0
            )
            look(browser.new_page(), link, daemon, peer, arguments.folder)
    print(f"The page works. Pictures are in {arguments.folder}.")


if __name__ == "__main__":
    main()
