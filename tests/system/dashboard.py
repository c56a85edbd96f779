"""The status page in Chromium: `python -m tests.system.dashboard [FOLDER] [--only truth|crowd]`.

truth    real daemons are killed, frozen and restarted, and the open page must say so in 15 s
crowd    a fleet of 200 real libp2p hosts, of which all but the daemon make up their reports

Needs Debian's chromium, and `pip install playwright`. It leaves pictures of the page in FOLDER.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from gnusnode.base.tenants import read_key
from gnusnode.inference.model.loading import load_model
from gnusnode.inference.model.settings import ModelSettings
from tests.support.daemons import LOOPBACK, Daemon, eventually, gnusnode
from tests.support.http_clients import MUSIC, WEATHER, json_schema
from tests.support.operators import Fleet, all_reach
from tests.support.specialists import random_specialist
from tests.system.stand_in_devices import FULL_DISK, MARKUP_NAME, stand_in_devices

DEVICES, OFFLINE = 200, 12
TRUTH_MS = 15_000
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
def dashboard(daemon, port=0):
    command = [sys.executable, "-m", "gnusnode", "dashboard", "--no-browser", "--home", daemon.home]
    command += ["--port", str(port)]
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
    expect(page.locator("#fleet-refresh[aria-disabled]")).to_have_count(0, timeout=60_000)


def look_at_fleet(page):
    rows, words = page.locator("#fleet tbody tr"), page.get_by_label("Filter devices")
    expect(rows).to_have_count(DEVICES, timeout=60_000)
    # The stand-ins share one thread, which is too slow while the browser starts.
    expect(page.locator("#fleet-note")).to_contain_text(
        f"{DEVICES - OFFLINE - 1} online", timeout=60_000
    )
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
    words.fill("zurich  FULL")
    assert sorted(column(page, "Name")) == sorted(f"till-{n}" for n in range(30, 181, 30))
    assert set(column(page, "Faults")) == {FULL_DISK}
    assert set(column(page, "Specialists")) == {"orders v3"}
    refresh(page)
    expect(rows).to_have_count(6)
    words.fill("no such device")
    expect(page.locator("#fleet-note")).to_contain_text("No device matches")
    words.fill("")
    page.locator("#fleet").evaluate("table => table.scrollTo(0, 0)")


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


def crowd(page, folder, model, pictures):
    gnusnode("swarm", "init", "--home", folder, check=True)
    settings = {"model.name": model, "swarm.key_file": folder / "swarm.key"}
    settings |= {"policy.generation_s": 2, "policy.cpu_share": 0.5}
    settings |= {"node.name": "hub", "swarm.max_connections": DEVICES}
    key = read_key(folder / "swarm.key")
    with (
        Daemon(folder / "hub", settings, "--listen", LOOPBACK) as daemon,
        dashboard(daemon) as link,
        ExitStack() as stack,
    ):
        teach(daemon, model, folder)
        work(daemon)
        eventually(lambda: daemon.status()["policy"]["history"], 180)
        stack.enter_context(stand_in_devices(folder, key, daemon.address, DEVICES - 1, OFFLINE))
        revoke = "swarm", "revoke", f"till-{DEVICES - OFFLINE - 1}", "--home", daemon.home
        gnusnode(*revoke, "--operator-key", folder / "swarm.operator.key", check=True)
        eventually(lambda: online(daemon) == DEVICES - OFFLINE - 1, 300)
        look(page, link, daemon, pictures)


def soon(what, locator, pattern):
    began = time.monotonic()
    expect(locator).to_contain_text(re.compile(pattern), timeout=TRUTH_MS)
    print(f"{what}: {time.monotonic() - began:.1f} s", flush=True)


@contextmanager
def frozen(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


def row_of(page, name):
    return page.locator("#fleet tbody tr", has=page.get_by_text(name, exact=True))


def use(page, hub, pictures):
    """As a person does, with a keyboard and then on a phone."""
    for _ in range(4):
        hub.chat("Count from one to fifty.", max_tokens=8)
    with ThreadPoolExecutor() as pool:
        list(pool.map(hub.chat, ["Count from one to ninety."] * 4))
    soon("answers counted", page.locator("#saved-note"), "; 8 answers")

    page.get_by_label("Filter devices").fill("cafe")
    assert column(page, "Name") == ["Café"]
    page.get_by_label("Filter devices").fill("")
    for name in "Refresh", "Errors":
        button = page.get_by_role("button", name=name)
        button.press("Enter")
        page.wait_for_timeout(5000)  # and so through a refresh
        expect(button).to_be_focused()

    page.set_viewport_size({"width": 375, "height": 700})
    page.locator("#fleet").scroll_into_view_if_needed()
    page.locator("#fleet").evaluate("table => table.scrollTo(10_000, 0)")
    expect(page.locator("#fleet").get_by_text("Café")).to_be_in_viewport(ratio=1)
    page.screenshot(path=pictures / "phone-scrolled.png")
    page.set_viewport_size({"width": 1100, "height": 700})


def truth(page, folder, model, pictures):
    state, problems = page.locator("#state"), []
    page.on("pageerror", lambda error: problems.append(error))
    with Fleet(folder) as fleet:
        hub = fleet.start("hub", settings={"model.name": model})
        hub.flags = (f"--listen={hub.address.partition('/p2p/')[0]}",)  # for its restart
        till = fleet.start("Café", hub, settings={"node.labels": "north"})
        fleet.start("van", hub, settings={"node.labels": "south", "engine.slots": 2})
        eventually(lambda: online(hub) == 3)
        for slots, label in (3, "north"), (5, "south"):
            fleet.order(hub, "set", f"engine.slots={slots}", "--label", label)
        all_reach(hub, 2, 3)
        with dashboard(hub) as link:
            page.goto(link)
            cafe = row_of(page, "Café")
            soon("a stage", cafe, r"onlinenow.*engine.slots=3 \(label north\)")
            assert column(page, "Overrides") == ["\N{EN DASH}"] * 2 + ["engine.slots"]
            use(page, hub, pictures)
            with frozen(till):
                soon("a device is frozen", cafe, r"offline.*ago.*does not answer")
            soon("it thaws", cafe, "onlinenow")
            till.kill()
            soon("it is killed", cafe, "offline.* ago")
            till.start()
            soon("it is back", cafe, "onlinenow")
            with frozen(hub):
                soon("the node is frozen", state, "The node does not answer")
                soon("and knows of nobody", cafe, "unknown.* ago")
                page.screenshot(path=pictures / "frozen.png", full_page=True)
            soon("it thaws", state, "Ready")
            hub.kill()
            soon("it is killed", state, "The node is not running")
            hub.start()
            soon("it is back", state, "Ready")
            soon("and so is its fleet", page.locator("#fleet-note"), "3 online")
        soon("the dashboard stops", state, "lost its dashboard")
        with dashboard(hub, re.search(r":(\d+)/", link)[1]):
            with page.expect_response(lambda response: response.status == 403):
                pass
            soon("it has a new link", state, "open its new link")
    assert not problems, problems


def main():
    checks = {"truth": truth, "crowd": crowd}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("build/dashboard"))
    parser.add_argument("--model", default="smollm2-135m")
    parser.add_argument("--only", choices=checks)
    arguments = parser.parse_args()
    chromium = shutil.which("chromium") or sys.exit(__doc__)
    with sync_playwright() as playwright:
        # Chromium's sandbox refuses to run as root, which is usual in containers.
        browser = playwright.chromium.launch(
            executable_path=chromium, chromium_sandbox=os.geteuid() != 0
        )
        for name in [arguments.only] if arguments.only else checks:
            with tempfile.TemporaryDirectory() as scratch, browser.new_page() as page:
                checks[name](page, Path(scratch), arguments.model, arguments.folder)
    print(f"The page works. Pictures are in {arguments.folder}.")


if __name__ == "__main__":
    main()
