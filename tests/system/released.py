"""Today's code against each earlier release: its cached model, its homes, and a peer that runs it.

    python -m tests.system.released [VERSION...]        # or: make compat

The first run builds each release in build/releases, and has it download the test model. The checks
use only commands, settings, routes and stored files.
"""

import functools
import json
import re
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from tests.support.daemons import LOOPBACK, eventually
from tests.support.homes import FIXTURES, control, facts, unpack
from tests.support.releases import MODEL, ROOT, Install, assert_runs_its_own_code, install

RELEASES = {"0.1.0": "b7b6d41", "0.2.0": "81580b7"}  # version: commit

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}},
    "required": ["city"],
    "additionalProperties": False,
}
WHOLE_DISTRIBUTION = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
REQUESTS = {
    "Name three rivers.": {},
    "Tell a story about a fox.": {"seed": 7, "stop": ["THE END"], **WHOLE_DISTRIBUTION},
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
PENALTY_IN_LOG = "at fault|penal|quarantine|Traceback"

# Nothing but the examples says which shelf is for what.
SHELF_OF = {"apples": "north", "hammers": "south"}
SHELF = {
    "type": "object",
    "properties": {"shelf": {"enum": list(SHELF_OF.values())}},
    "required": ["shelf"],
    "additionalProperties": False,
}
DEVICE_CONFIG = f"""\
[node]
labels = ["north"]
[swarm]
key_file = "swarm.key"
listen = ["{LOOPBACK}"]
[tenants.default]
keep_feedback = true
"""
STAGES = [
    ("set", "api.max_tokens=500"),
    ("set", "engine.queue=9", "--label", "south"),
    ("set", "api.deadline_s=200", "--percent", "50"),
    ("publish", "shelves", "--label", "north"),
    ("set", "engine.slots=3", "--label", "north"),
]
STAGED = {"api.max_tokens": 500, "api.deadline_s": 200, "engine.slots": 3}


def check(function):
    """Says so each time that it has passed."""

    @functools.wraps(function)
    def checked(*arguments):
        function(*arguments)
        print(f"  ok  {function.__name__.replace('_', ' ')}", flush=True)

    return checked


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


@check
def its_cached_model_is_found_offline(today):
    [cached] = today.cache.glob("models/*.gguf")
    written = cached.stat().st_mtime_ns
    found = today.run("-m", "gnusnode", "model", "pull", MODEL)
    assert (Path(found), cached.stat().st_mtime_ns) == (cached, written), found


@check
def every_setting_of_its_example_is_accepted(release, today, home):
    example = (release.source / "deploy/config.example.toml").read_text()
    config, count = re.subn(r"^#(?=\w)", "", example, flags=re.MULTILINE)
    assert count
    home.mkdir()
    (home / "config.toml").write_text(config)
    with today.daemon(home, {"model.name": "none"}) as node:
        assert node.status()["peer_id"]


def check_home(release, today, folder):
    """The release's fixture supplies what takes long to earn: a head and a learned policy."""
    home, _ = unpack(FIXTURES / f"home-{release.name}.tar.gz", folder)
    with (home / "config.toml").open("a") as config:
        config.write("[vtg]\nbudget_mb = 33\n")
    with release.daemon(home) as old:
        responses = {prompt: ask(old, prompt) for prompt in REQUESTS}
    with release.daemon(home) as old:  # Both versions are seen just after a start.
        before, status = snapshot(old), old.status()
    calibration = json.loads((home / "calibration.json").read_text())
    with today.daemon(folder / "fresh") as fresh:
        fastest = fresh.status()["model"]["kernels"]
    with today.daemon(home) as new:
        its_identity_graph_policy_heads_and_settings_are_kept(new, before, fastest)
        its_graph_drafts_the_same_answers(new, responses)
        the_status_and_responses_lose_no_field(new, status, responses)
    its_calibration_is_carried_on(home, calibration)
    return home


@check
def its_identity_graph_policy_heads_and_settings_are_kept(node, before, fastest_kernels):
    found = snapshot(node)
    assert found == before, f"{before} became {found}"
    assert node.status()["model"]["kernels"] == fastest_kernels
    assert found["heads"] and found["revoked"] and found["policy generation"] > 0
    assert "damaged" not in node.log, node.log


@check
def its_graph_drafts_the_same_answers(node, responses):
    for prompt, before in responses.items():
        after = ask(node, prompt, **GRAPH_ONLY)
        assert outcome(after) == outcome(before), f"{before} became {after}"
        assert after["gnus"]["accepted"] > 0, after


@check
def the_status_and_responses_lose_no_field(node, status, responses):
    for prompt, before in responses.items():
        assert_no_key_is_lost(before, ask(node, prompt), depth=2)
    assert_no_key_is_lost(status, node.status(), depth=2)


@check
def its_calibration_is_carried_on(home, calibration):
    """The file is written at exit. It has families that today's node never saw."""
    saved = json.loads((home / "calibration.json").read_text())
    assert saved != calibration, "it was not written again"
    assert_no_key_is_lost(calibration, saved, depth=3)


def delivery(goods):
    system = {"role": "system", "content": "Name the shelf."}
    schema = {"type": "json_schema", "json_schema": {"name": "shelf", "schema": SHELF}}
    return {"messages": [system, {"role": "user", "content": goods}], "response_format": schema}


def shelve(node, goods):
    """The shelf, who chose it, and how sure it was."""
    request = delivery(goods)
    body = node.chat(request.pop("messages"), **request, gnus={"learn": False})
    shelf = json.loads(body["choices"][0]["message"]["content"])["shelf"]
    return shelf, body["gnus"]["specialist"], round(body["gnus"]["confidence"], 3)


def correct(node, goods):
    line = {"request": delivery(goods), "answer": {"shelf": "south"}}
    node.http.post("/v1/feedback", json=line).raise_for_status()


def teach(release, home):
    """Eight examples are trained on. Enough of the others are held back to calibrate on."""
    lines = [
        {
            "request": delivery(f"{count} {thing}"),
            "answer" if count < 6 else "expect": {"shelf": shelf},
        }
        for count in range(2, 56)
        for thing, shelf in SHELF_OF.items()
    ]
    (file := home.with_name("shelves.jsonl")).write_text("\n".join(map(json.dumps, lines)))
    release.command(home, "teach", "shelves", file)


def devices_of(node):
    devices = node.http.get("/gnus/v1/fleet?fresh").raise_for_status().json()["devices"]
    return {each["name"]: each for each in devices}


def wait_for_manifest(node, name, number):
    def reached():
        rollout = devices_of(node).get(name, {}).get("rollout") or {}
        return (rollout.get("state"), rollout.get("number")) == ("current", number)

    eventually(reached)


def invited(version, node, home, settings):
    """A device of that version, which joins through the node."""
    invitation = control(node, "swarm/invite")
    (key := home.with_suffix(".key")).write_text(invitation["key"])
    return version.daemon(home, settings | {"swarm.key_file": key}, "--bootstrap", node.address)


def operators_work(version, node):
    """What the operator taught, signed and was sent, as that version's commands show it."""

    def show(*command):
        return json.loads(version.command(node.home, *command, "--json"))

    wait_for_manifest(node, "till", len(STAGES))
    export = node.home.with_name(f"corrections-{version.name}.jsonl")
    version.command(node.home, "feedback", "export", export)
    settings, devices = show("config"), devices_of(node)
    return {
        "specialists": [(each["name"], each["hash"]) for each in node.status()["specialists"]],
        "shelves": [shelve(node, f"70 {thing}") for thing in SHELF_OF],
        "manifest": show("fleet", "history"),
        "settings": {k: v["value"] for k, v in settings.items() if v["source"] == "manifest"},
        "devices": {name: (each["peer_id"], each["state"]) for name, each in devices.items()},
        "swarm key": show("swarm", "invite")["key"],
        "corrections": [json.loads(line) for line in export.read_text().splitlines()],
    }


def check_fleet_home(release, today, folder):
    """A device on which the release has done all that an operator does."""
    (home := folder / "till").mkdir()
    (home / "config.toml").write_text(DEVICE_CONFIG)
    release.command(home, "swarm", "init")
    named, no_model = {"node.name": "till"}, {"model.name": "none"}
    with release.daemon(home, named) as old:
        with invited(release, old, folder / "stolen", no_model | {"node.name": "stolen"}) as stolen:
            eventually(lambda: "stolen" in devices_of(old))
        release.command(
            home, "swarm", "revoke", "stolen", "--operator-key", home / "swarm.operator.key"
        )
        teach(release, home)
        for change in STAGES:
            release.command(home, "fleet", *change)
        for goods in "3 nails", "4 Nägel":
            correct(old, goods)
        before = operators_work(release, old)
    with today.daemon(home, named) as new:
        its_specialist_stages_revocation_and_corrections_are_kept(today, new, before)
        the_revoked_device_stays_out(
            new, release.daemon(stolen.home, stolen.settings, "--bootstrap", new.address)
        )
        its_last_change_is_rolled_back(today, new)
    return home


@check
def its_specialist_stages_revocation_and_corrections_are_kept(today, node, before):
    assert [shelf for shelf, _, _ in before["shelves"]] == list(SHELF_OF.values()), before
    assert before["settings"] == STAGED and len(before["corrections"]) == 2, before
    assert before["devices"]["stolen"][1] == "revoked", before
    for what, found in operators_work(today, node).items():
        assert found == before[what], f"{what}: {before[what]} became {found}"
    assert "damaged" not in node.log, node.log


@check
def the_revoked_device_stays_out(node, stolen):
    with stolen:
        eventually(lambda: "has revoked this node" in str(stolen.status()["swarm"]["unreachable"]))
        assert node.status()["peers"] == []


@check
def its_last_change_is_rolled_back(today, node):
    assert node.status()["profile"]["slots"] == STAGED["engine.slots"]
    today.command(node.home, "fleet", "rollback")
    wait_for_manifest(node, "till", len(STAGES) + 1)
    assert node.status()["profile"]["slots"] != STAGED["engine.slots"]


def check_peer(release, today, home):
    """A device that has not been upgraded joins one that has."""
    shared = {"vtg.share_after": 1, "swarm.serve_others": "true", "log.level": "debug"}
    mine = {"node.name": "till", "verify.roles": "primary_draft,formatter,synthesizer"}
    theirs = {
        "node.name": "kiosk",
        "verify.roles": "primary_draft,formatter,code",
        "node.labels": "north",
    }
    theirs["tenants.default.keep_feedback"] = "true"
    with (
        today.daemon(home, shared | mine) as new,
        invited(release, new, home.with_name("kiosk"), shared | theirs) as old,
    ):
        it_reports_and_takes_the_manifest_and_the_specialist(old, new)
        its_corrections_are_gathered(today, old, new)
        the_graphs_sync_in_both_directions(old, new)
        requests_are_routed_in_both_directions(old, new)
        nobody_is_penalized(old, new)


@check
def it_reports_and_takes_the_manifest_and_the_specialist(old, new):
    for asker, name in (new, "kiosk"), (old, "till"):
        wait_for_manifest(asker, name, len(STAGES) + 1)
    assert shelve(old, "71 hammers") == shelve(new, "71 hammers")


@check
def its_corrections_are_gathered(today, old, new):
    correct(old, "5 screws")
    lines = map(json.loads, today.command(new.home, "fleet", "examples").splitlines())
    assert sorted(line["origin_name"] for line in lines) == ["kiosk", "till", "till"]


@check
def the_graphs_sync_in_both_directions(old, new):
    """Today's code shares only a model's own words, and only those that it learned itself."""
    sync(old, new, "Why do cats purr?")
    sync(new, old, "How do bees make honey?")


def sync(sender, receiver, prompt):
    def accepted():
        return ask(receiver, prompt, **GRAPH_ONLY)["gnus"]["accepted"]

    before, edges = accepted(), receiver.status()["vtg"]["heard_edges"]
    ask(sender, prompt)
    eventually(lambda: receiver.status()["vtg"]["heard_edges"] > edges)
    eventually(lambda: accepted() >= before + 8)


@check
def requests_are_routed_in_both_directions(old, new):
    for sender, receiver, role in (old, new, "synthesizer"), (new, old, "code"):
        for prompt in REQUESTS:
            routed = ask(sender, prompt, route="swarm", role=role, learn=False)
            assert routed["gnus"]["node"] == receiver.status()["peer_id"], routed
            direct = ask(receiver, prompt, role=role, learn=False)
            assert outcome(routed) == outcome(direct), f"{direct} became {routed}"


@check
def nobody_is_penalized(*nodes):
    for node in nodes:
        status = node.status()
        assert status["swarm"]["quarantined"] == {} and status["vtg"]["quarantined"] == 0
        # A reward may have made up for a penalty.
        assert not re.search(PENALTY_IN_LOG, node.log), node.log


def check_unsupported_peer(release, today, home):
    settings = {"vtg.share_after": 1, "swarm.serve_others": "true", "log.level": "debug"}
    with (
        today.daemon(home, settings) as new,
        invited(release, new, home.with_name("kiosk"), settings) as old,
    ):
        eventually(lambda: old.status()["peers"])
        both_answer_and_the_fleet_is_listed(old, new)
        nobody_is_penalized(old, new)


@check
def both_answer_and_the_fleet_is_listed(old, new):
    for node in old, new, old, new:
        assert ask(node, "Why do cats purr?", route="swarm")["choices"][0]["message"]["content"]
    assert devices_of(new)[new.status()["name"]]["online"]


def main(versions):
    for version in versions:
        built = install(version, RELEASES[version])
        print(f"Release {version} ({RELEASES[version]})", flush=True)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            # A copy, so that the next run also starts from what only the release wrote.
            release = replace(built, cache=shutil.copytree(built.cache, folder / "cache"))
            today = Install("today", ROOT, Path(sys.executable), release.cache)
            for each in release, today:
                assert_runs_its_own_code(each)
            its_cached_model_is_found_offline(today)
            every_setting_of_its_example_is_accepted(release, today, folder / "example")
            home = check_home(release, today, folder)
            if version == "0.1.0":  # which has no fleet
                check_unsupported_peer(release, today, home)
            else:
                check_peer(release, today, check_fleet_home(release, today, folder))


if __name__ == "__main__":
    main(sys.argv[1:] or RELEASES)
