"""The status page of a real daemon in Chromium: `python -m tests.system.dashboard [FOLDER]`.

Needs Debian's chromium, and `pip install playwright`. It leaves pictures of the page at desktop and
phone width in FOLDER. The fleet is 200 real libp2p hosts, of which all but the daemon make up their
reports.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from gnusnode.base.tenants import read_key
from gnusnode.inference.model.loading import load_model
from gnusnode.inference.model.settings import ModelSettings
from tests.support.daemons import LOOPBACK, Daemon, eventually, gnusnode
from tests.support.http_clients import MUSIC, WEATHER, json_schema
from tests.support.specialists import random_specialist
from tests.system.stand_in_devices import FULL_DISK, MARKUP_NAME, stand_in_devices

DEVICES, OFFLINE = 200, 12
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


def teach(daemon, model, folder):
    loaded = load_model(ModelSettings(name=model, threads=1))
    file = random_specialist(folder, loaded)
    loaded.runtime.close()
    gnusnode("specialist", "import", file, "--home", daemon.home, check=True)


def online(daemon):
    return sum(each["online"] for each in daemon.http.get("/gnus/v1/fleet").json()["devices"])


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


def column(page, heading):
    index = page.locator("#fleet th").all_inner_texts().index(heading)
    return page.locator(f"#fleet td:nth-child({index + 1})").all_inner_texts()


def refresh(page):
    page.get_by_role("button", name="Refresh").click()
    expect(page.get_by_role("button", name="Refresh")).to_be_enabled(timeout=60_000)


def look_at_fleet(page):
    rows, words = page.locator("#fleet tbody tr"), page.get_by_label("Filter devices")
    expect(rows).to_have_count(DEVICES, timeout=60_000)
    refresh(page)  # The stand-ins share one thread, which is too slow while the browser starts.
    expect(page.locator("#fleet-note")).to_contain_text(f"{DEVICES - OFFLINE - 1} online")
    names = column(page, "Name")
    assert MARKUP_NAME in names and names.index("till-9") + 1 == names.index("till-10")

    for descending in False, True:
        page.locator("#fleet").get_by_role("button", name="Requests").click()
        cells = column(page, "Requests")
        known = [int(cell.replace(",", "")) for cell in cells[: -OFFLINE - 1]]
        assert known == sorted(known, reverse=descending) and max(known) > 10_000

    for state, number in ("Offline", OFFLINE), ("Revoked", 1), ("All devices", DEVICES):
        page.get_by_label("Show").select_option(label=state)
        expect(rows).to_have_count(number)
    words.fill("ZÜRICH  full")
    assert sorted(column(page, "Name")) == sorted(f"till-{n}" for n in range(30, 181, 30))
    assert set(column(page, "Faults")) == {FULL_DISK}
    assert set(column(page, "Specialists")) == {"orders v3"}
    refresh(page)
    expect(rows).to_have_count(6)
    words.fill("no such device")
    expect(page.locator("#fleet")).to_contain_text("No device matches")
    words.fill("")


def look(page, link, daemon, folder):
    problems, addresses = [], []
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: addresses.append(request.url))
    page.goto(link)
    expect(page.locator("#drafters")).to_contain_text("schema_rule")
    expect(page.locator("#peers")).to_contain_text("till-2")
    expect(page.locator("#specialists")).to_contain_text("orders")
    expect(page.locator("#node")).to_contain_text(daemon.status()["model"]["tool_format"])
    look_at_fleet(page)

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
        folder = Path(scratch)
        gnusnode("swarm", "init", "--home", folder, check=True)
        settings = {"model.name": arguments.model, "swarm.key_file": folder / "swarm.key"}
        settings |= {"policy.generation_s": 2, "policy.cpu_share": 0.5}
        settings |= {"node.name": "hub", "swarm.max_connections": DEVICES}
        key = read_key(folder / "swarm.key")
        with (
            Daemon(folder / "hub", settings, "--listen", LOOPBACK) as daemon,
            dashboard(daemon) as link,
            ExitStack() as stack,
        ):
            teach(daemon, arguments.model, folder)
            work(daemon)
            eventually(lambda: daemon.status()["policy"]["history"], 180)
            stack.enter_context(stand_in_devices(folder, key, daemon.address, DEVICES - 1, OFFLINE))
            revoke = "swarm", "revoke", f"till-{DEVICES - OFFLINE - 1}", "--home", daemon.home
            gnusnode(*revoke, "--operator-key", folder / "swarm.operator.key", check=True)
            eventually(lambda: online(daemon) == DEVICES - OFFLINE - 1, 300)
            # Chromium's sandbox refuses to run as root, which is usual in containers.
            browser = playwright.chromium.launch(
                executable_path=chromium, chromium_sandbox=os.geteuid() != 0
            )
            look(browser.new_page(), link, daemon, arguments.folder)
    print(f"The page works. Pictures are in {arguments.folder}.")


if __name__ == "__main__":
    main()
