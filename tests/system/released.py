"""Today's code against each earlier release: its home, its cached model, and a fleet of both.

    python -m tests.system.released        # or: make compat

The first run builds each release in build/releases, and has it download the test model. The checks
use only commands, settings, routes and stored files. To add one, write a function and list it in
`HOME_CHECKS` or `FLEET_CHECKS`, or add a row to `REQUESTS`.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from dataclasses import dataclass
from pathlib import Path

from gnusnode.drafters.heads.store import write_file
from gnusnode.model.kernels.library import cpu_sets
from tests.support.daemons import LOOPBACK, TEST_SETTINGS, Daemon, eventually, gnusnode
from tests.support.homes import FIXTURES, HEAD, blank_head, control, facts, unpack

RELEASES = {"0.1.0": "b7b6d41"}  # version: commit

ROOT = Path(__file__).parents[2]
MODEL = TEST_SETTINGS["model.name"]
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}},
    "required": ["city"],
    "additionalProperties": False,
}
REQUESTS = {
    "Name three rivers.": {},
    "Tell a story about a fox.": {"temperature": 1, "seed": 7, "stop": ["THE END"]},
    "Name a colour.": {"max_tokens": 4, "logprobs": True, "top_logprobs": 2},
    "Ada lives in Oslo. Where does Ada live?": {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": CITY}}
    },
    "What is the weather in Oslo?": {
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": CITY}}],
        "tool_choice": "required",
        "max_tokens": 64,
    },
}
GRAPH_ONLY = {"drafters": ["vtg_lookup"], "learn": False}
NEWCOMER_REPUTATION = 0.2
PENALTY_IN_LOG = "at fault|penal|quarantine|Traceback"


@dataclass(frozen=True)
class Install:
    """One version of gnusnode: its source, and an interpreter that imports it."""

    name: str
    source: Path
    python: Path

    def env(self, cache):
        return {"PYTHONPATH": str(self.source), "PYTHONSAFEPATH": "1", "GNUSNODE_CACHE": str(cache)}

    def run(self, *arguments, cache, **env):
        command, env = [self.python, *arguments], os.environ | self.env(cache) | env
        return subprocess.check_output(command, env=env, text=True).strip()

    def daemon(self, home, cache, settings=None, *flags):
        daemon = Daemon(home, settings, *flags, env=self.env(cache) | {"HF_HUB_OFFLINE": "1"})
        daemon.program = (self.python, "-m", "gnusnode")
        return daemon


TODAY = Install("today", ROOT, Path(sys.executable))


def install(version, commit):
    """The release, and the model cache that it wrote."""
    folder = ROOT / "build/releases" / f"{commit}-{sys.implementation.cache_tag}"
    source, cache = folder / "source", folder / "cache"
    release = Install(version, source, folder / "venv/bin/python")
    if not (folder / "installed").exists():
        print(f"Building {version} in {folder}", flush=True)
        source.mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=source, check=True)
        # A folder named in a .pth file lends its packages, but its own .pth files are not read.
        # So the release gets the compiled llama.cpp, and not today's editable install.
        venv.create(folder / "venv", symlinks=True, clear=True)
        [packages] = folder.glob("venv/lib/*/site-packages")
        (packages / "release.pth").write_text(f"{source}\n{sysconfig.get_path('purelib')}\n")
        build = [release.python, "setup.py", "--quiet", "build_ext", "--inplace"]
        subprocess.run(build, cwd=source, env=os.environ | release.env(cache), check=True)
        release.run("-m", "gnusnode", "model", "pull", MODEL, cache=cache)
        (folder / "installed").touch()
    return release, cache


def assert_runs_its_own_code(version, cache):
    """Python would otherwise be free to import one version twice, and every check would pass."""
    find = (
        "from importlib.util import find_spec as f;"
        "kernels = f('gnusnode.model.kernels._cpu') or f('gnusnode.model.kernels._native');"
        "print(f('gnusnode').origin, kernels.origin, sep='\\n')"
    )
    for path in version.run("-c", find, cache=cache).splitlines():
        assert Path(path).is_relative_to(version.source / "gnusnode"), path


def ask(node, prompt, **options):
    return node.chat(prompt, **REQUESTS.get(prompt, {}), gnus=options)


def outcome(response):
    """What must not depend on the node that answered."""
    [choice] = response["choices"]
    calls = [call["function"] for call in choice["message"].get("tool_calls") or ()]
    tokens = [each["token"] for each in (choice.get("logprobs") or {}).get("content", ())]
    return choice["message"]["content"], calls, tokens, choice["finish_reason"]


def keys(value, depth):
    """The paths to the keys of nested objects."""
    if depth == 0 or not isinstance(value, dict):
        return set()
    below = {(key, *path) for key in value for path in keys(value[key], depth - 1)}
    return {(key,) for key in value} | below


def assert_no_key_is_lost(old, new, depth):
    lost = keys(old, depth) - keys(new, depth)
    assert not lost, f"missing: {sorted(lost)}"


def snapshot(node):
    status = node.status()
    return facts(node) | {
        "edges by tenant": status["vtg"]["by_tenant"],
        "answers learned": status["vtg"]["answers"],
        "shard budget": status["vtg"]["budget_bytes"],
        "policy generation": status["policy"]["generation"],
        "policy pinned": status["policy"]["pinned"],
        "our kernels": status["model"]["kernels"] != "stock",  # the set may be a wider one
    }


@dataclass(frozen=True)
class Upgrade:
    """What a release wrote and said, and today's node on the same home."""

    snapshot: dict
    status: dict
    responses: dict
    calibration: dict
    node: Daemon


def its_identity_graph_policy_heads_and_settings_are_kept(upgrade):
    found = snapshot(upgrade.node)
    assert found == upgrade.snapshot, f"{upgrade.snapshot} became {found}"
    assert upgrade.node.status()["model"]["kernels"] == next(iter(cpu_sets()), "stock")
    assert found["heads"] and found["revoked"] and found["policy generation"] > 0
    assert "damaged" not in upgrade.node.log, upgrade.node.log


def its_graph_drafts_the_same_answers(upgrade):
    for prompt, before in upgrade.responses.items():
        after = ask(upgrade.node, prompt, **GRAPH_ONLY)
        assert outcome(after) == outcome(before), f"{before} became {after}"
        assert after["gnus"]["accepted"] > 0, after


def the_status_and_responses_lose_no_field(upgrade):
    for prompt, before in upgrade.responses.items():
        assert_no_key_is_lost(before, ask(upgrade.node, prompt), depth=2)
    assert_no_key_is_lost(upgrade.status, upgrade.node.status(), depth=2)


def its_calibration_is_carried_on(upgrade):
    """Last, since the file is written at exit. It has families that today's node never saw."""
    assert upgrade.node.stop() == 0
    saved = json.loads((upgrade.node.home / "calibration.json").read_text())
    assert saved != upgrade.calibration, "it was not written again"
    assert_no_key_is_lost(upgrade.calibration, saved, depth=3)


HOME_CHECKS = [
    its_identity_graph_policy_heads_and_settings_are_kept,
    its_graph_drafts_the_same_answers,
    the_status_and_responses_lose_no_field,
    its_calibration_is_carried_on,
]


def check_home(release, cache, folder):
    """The release's fixture supplies what takes long to earn: a head and a learned policy."""
    home, _ = unpack(FIXTURES / f"home-{release.name}.tar.gz", folder)
    with (home / "config.toml").open("a") as config:
        config.write("[vtg]\nbudget_mb = 33\n")
    with release.daemon(home, cache) as old:
        responses = {prompt: ask(old, prompt) for prompt in REQUESTS}
    with release.daemon(home, cache) as old:  # Both versions are seen just after a start.
        before, status = snapshot(old), old.status()
    calibration = json.loads((home / "calibration.json").read_text())
    with TODAY.daemon(home, cache) as new:
        for check in HOME_CHECKS:
            check(Upgrade(before, status, responses, calibration, new))
            passed(check)


def its_cached_model_is_found_offline(cache):
    [cached] = cache.glob("models/*.gguf")
    written = cached.stat().st_mtime_ns
    found = TODAY.run("-m", "gnusnode", "model", "pull", MODEL, cache=cache, HF_HUB_OFFLINE="1")
    assert (Path(found), cached.stat().st_mtime_ns) == (cached, written), found


def every_setting_of_its_example_is_accepted(release, cache, home):
    example = (release.source / "deploy/config.example.toml").read_text()
    config, count = re.subn(r"^#(?=\w)", "", example, flags=re.MULTILINE)
    assert count
    home.mkdir()
    (home / "config.toml").write_text(config)
    with TODAY.daemon(home, cache, {"model.name": "none"}) as node:
        assert node.status()["peer_id"]


@dataclass(frozen=True)
class Peer:
    name: str
    role: str  # that only this peer serves, so that a request for it must be routed here
    node: Daemon

    @property
    def id(self):
        return self.node.status()["peer_id"]

    def reputation_of(self, other):
        peers = self.node.status()["peers"]
        return next((each["standing"] for each in peers if each["peer_id"] == other.id), None)


def the_graph_syncs(sender, receiver):
    prompt = f"Describe the word {sender.role}."

    def accepted():
        return ask(receiver.node, prompt, **GRAPH_ONLY)["gnus"]["accepted"]

    before, edges = accepted(), receiver.node.status()["vtg"]["heard_edges"]
    ask(sender.node, prompt)
    eventually(lambda: receiver.node.status()["vtg"]["heard_edges"] > edges)
    eventually(lambda: accepted() >= before + 8)


def requests_are_routed(sender, receiver):
    options = {"role": receiver.role, "learn": False}
    for prompt in REQUESTS:
        routed = ask(sender.node, prompt, route="swarm", **options)
        assert routed["gnus"]["node"] == receiver.id, routed
        direct = ask(receiver.node, prompt, **options)
        assert outcome(routed) == outcome(direct), f"{direct} became {routed}"


def every_drafter_of_the_sender_can_be_named(sender, receiver):
    drafters = sender.node.status()["profile"]["drafter_backends"]
    routed = ask(sender.node, "Hello", route="swarm", role=receiver.role, drafters=drafters)
    assert routed["gnus"]["node"] == receiver.id, routed


def a_stream_is_routed(sender, receiver):
    body = {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0, "max_tokens": 32}
    body |= {"stream": True, "gnus": {"route": "swarm", "role": receiver.role}}
    events = sender.node.http.post("/v1/chat/completions", json=body).raise_for_status().text
    chunks = map(json.loads, re.findall(r"^data: (\{.*)$", events, re.MULTILINE))
    deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
    direct = ask(receiver.node, "Hello", role=receiver.role)["choices"][0]["message"]["content"]
    assert "".join(delta.get("content") or "" for delta in deltas) == direct, events


def fleet_of(node):
    devices = node.http.get("/gnus/v1/fleet").raise_for_status().json()["devices"]
    return {each["peer_id"]: each for each in devices}


def it_is_listed_as_too_old_to_manage(old, new):
    listed = fleet_of(new.node)[old.id]
    assert listed["online"] and listed["too_old"], listed
    assert (listed["release"], listed["model"]) == (old.name, MODEL), listed
    assert "too old to manage" in gnusnode("fleet", "status", "--home", new.node.home).stdout


def a_device_behind_it_is_reached_and_two_copies_of_one_back_off(old, new, start):
    """The release passes no query on, and throws one copy off whenever the other connects."""
    join = "--bootstrap", old.node.address
    with start("till", "--listen", LOOPBACK, *join) as till:
        till_id = till.status()["peer_id"]
        eventually(lambda: fleet_of(new.node).get(till_id, {}).get("requests") == 0)
    with start("first", *join) as first:
        (copy := first.home.with_name("copy")).mkdir()
        shutil.copy(first.home / "identity.json", copy)
        with start("copy", *join) as second:
            eventually(lambda: any("gnusnode reset" in str(n.status()) for n in (first, second)))


def a_manifest_reaches_a_device_behind_it(old, new, start):
    with start("far", "--listen", LOOPBACK, "--bootstrap", old.node.address) as far:
        eventually(lambda: len(new.node.status()["peers"]) == 2)
        key = "--operator-key", far.home.with_name("swarm.operator.key")
        gnusnode("fleet", "set", "api.max_tokens=999", *key, "--home", new.node.home, check=True)
        eventually(lambda: "manifest in effect" in far.log)


def two_copies_of_it_do_not_throw_each_other_off(release, cache, folder, settings):
    with TODAY.daemon(folder / "hub", cache, settings, "--listen", LOOPBACK) as hub:
        join = "--bootstrap", hub.address
        with release.daemon(folder / "original", cache, settings, *join) as original:
            eventually(lambda: hub.status()["peers"])
            (folder / "clone").mkdir()
            shutil.copy(original.home / "identity.json", folder / "clone")
            with release.daemon(folder / "clone", cache, settings, *join):
                eventually(lambda: hub.log.count("two devices have its identity") >= 3)
                assert hub.log.count("peer joined") == 1, hub.log


def a_head_is_fetched(sender, receiver):
    """The receiver evaluates a head only once it has answers of its own."""
    status, size = sender.node.status(), 8 + (sender.name == TODAY.name)  # two files
    write_file(sender.node.home / HEAD, blank_head(status["profile"]["fingerprint"], size))
    control(sender.node, "heads/reload")
    control(sender.node, "heads/publish", name="frozen_micro_mtp.general")
    for topic in "the sea", "a fox", "Oslo", "bread":
        receiver.node.chat(f"Write a long story about {topic}.", max_tokens=100)
    eventually(lambda: re.search(r"head (adopted|declined)", receiver.node.log))


def nobody_is_penalized(sender, receiver):
    assert sender.node.status()["swarm"]["quarantined"] == {}
    assert sender.node.status()["vtg"]["quarantined"] == 0
    assert sender.reputation_of(receiver) >= NEWCOMER_REPUTATION
    # A reward may have made up for a penalty.
    assert not re.search(PENALTY_IN_LOG, sender.node.log), sender.node.log


FLEET_CHECKS = [
    the_graph_syncs,
    requests_are_routed,
    every_drafter_of_the_sender_can_be_named,
    a_stream_is_routed,
    a_head_is_fetched,
    nobody_is_penalized,
]


def check_fleet(release, cache, folder):
    gnusnode("swarm", "init", "--home", folder, check=True)
    shared = {
        "swarm.key_file": folder / "swarm.key",
        "swarm.serve_others": "true",
        "vtg.share_after": 1,
    }
    shared |= {"swarm.neighbours": 1}  # so today's nodes meet only through the release

    def peer(version, role, *flags):
        settings = shared | {"verify.roles": f"primary_draft,{role}", "log.level": "debug"}
        (home := folder / version.name).mkdir()
        shutil.copy(folder / "home/costs.json", home)  # Saves measuring the cost curve again.
        return Peer(version.name, role, version.daemon(home, cache, settings, *flags))

    no_model = shared | {"model.name": "none"}

    def start(name, *flags):
        return TODAY.daemon(folder / name, cache, no_model, *flags)

    old = peer(release, "code", "--listen", LOOPBACK)
    with old.node:
        new = peer(TODAY, "synthesizer", "--bootstrap", old.node.address)
        with new.node:
            eventually(lambda: old.reputation_of(new) and new.reputation_of(old))
            it_is_listed_as_too_old_to_manage(old, new)
            passed(it_is_listed_as_too_old_to_manage)
            for check in FLEET_CHECKS:
                for sender, receiver in (old, new), (new, old):
                    check(sender, receiver)
                    passed(check, f": {sender.name} to {receiver.name}")
            a_manifest_reaches_a_device_behind_it(old, new, start)
            passed(a_manifest_reaches_a_device_behind_it)
            a_device_behind_it_is_reached_and_two_copies_of_one_back_off(old, new, start)
            passed(a_device_behind_it_is_reached_and_two_copies_of_one_back_off)
    two_copies_of_it_do_not_throw_each_other_off(release, cache, folder, no_model)
    passed(two_copies_of_it_do_not_throw_each_other_off)


def passed(check, detail=""):
    print(f"  ok  {check.__name__.replace('_', ' ')}{detail}", flush=True)


def main():
    for version, commit in RELEASES.items():
        release, its_cache = install(version, commit)
        print(f"Release {version} ({commit})", flush=True)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            # A copy, so that the next run also starts from what only the release wrote.
            cache = shutil.copytree(its_cache, folder / "cache")
            for each in release, TODAY:
                assert_runs_its_own_code(each, cache)
            its_cached_model_is_found_offline(cache)
            passed(its_cached_model_is_found_offline)
            every_setting_of_its_example_is_accepted(release, cache, folder / "example")
            passed(every_setting_of_its_example_is_accepted)
            check_home(release, cache, folder)
            check_fleet(release, cache, folder)


if __name__ == "__main__":
    main()
