"""Homes as each release left them, which every later release must open.

`python -m tests.support.homes` adds this release's to tests/fixtures. Never replace one.
"""

import json
import tarfile
import tempfile
from dataclasses import asdict
from io import BytesIO
from pathlib import Path

import numpy as np

from gnusnode import __version__
from gnusnode.base.home import Home, VersionedJsonFile
from gnusnode.cli.client import upload
from gnusnode.inference.drafters.heads import file_format
from gnusnode.inference.drafters.heads.architecture import HeadShape
from gnusnode.inference.drafters.heads.store import write_file
from gnusnode.inference.model.lora import LoraWeights
from gnusnode.inference.policy import store
from gnusnode.inference.policy.learning.generations import CandidatePolicy
from gnusnode.inference.policy.learning.rollout import PolicyRollout
from gnusnode.inference.policy.weights import SHAPE, Policy
from gnusnode.swarm.membership.reputation import PeerReputation
from gnusnode.swarm.protocol.identity import Identity
from gnusnode.teaching.specialists.card import Card, write_specialist
from tests.support.daemons import LOOPBACK, Daemon, eventually, gnusnode
from tests.support.engines import COSTS

FIXTURES = Path(__file__).parents[1] / "fixtures"
CURRENT = FIXTURES / f"home-{__version__}.tar.gz"
HEAD = "heads/default/frozen_micro_mtp.general.safetensors"
QUESTION = "Describe the sea."
CONFIG = f"""\
format = 1

[swarm]
key_file = "swarm.key"
listen = ["{LOOPBACK}"]
monthly_cap_mb = 500

[tenants.kept]
keep_feedback = true
[tenants.gone]
"""


def unpack(archive, folder):
    """The home, and the `facts` that were true of it."""
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    return folder / "home", json.loads((folder / "facts.json").read_text())


def control(daemon, name, /, **arguments):
    return daemon.http.post(f"/gnus/v1/{name}", json=arguments).raise_for_status().json()


def facts(daemon):
    status, roster = daemon.status(), control(daemon, "swarm/roster")
    return {
        "peer_id": status["peer_id"],
        "fingerprint": status["profile"]["fingerprint"],
        "edges": status["vtg"]["edges"] + status["vtg"]["dormant_edges"],
        "policy": status["policy"]["hash"],
        "members": roster["members"],
        "revoked": roster["revoked"],
        "heads": [head["hash"] for head in control(daemon, "heads/list")["heads"]],
    }


def facts_since_first_release(daemon):
    status, devices = daemon.status(), daemon.http.get("/gnus/v1/fleet").json()["devices"]
    exported = daemon.http.post("/gnus/v1/feedback/export", json={"tenant": "kept"}).content
    return facts(daemon) | {
        "specialists": [each["hash"] for each in status["specialists"]],
        "corrections": [*map(json.loads, exported.splitlines())],
        "manifest": [each["manifest"] for each in devices if each["peer_id"] == status["peer_id"]],
    }


def blank_head(fingerprint, shortlist=8):
    """The smallest that the format allows. Its zeros pack into next to nothing."""
    label = file_format.HeadMetadata(
        "frozen_micro_mtp", None, fingerprint, HeadShape(576, 64, 64, shortlist)
    )
    tensors = {name: np.zeros(shape) for name, shape in file_format.layout(label).items()}
    return file_format.encode(label, tensors | {"shortlist": np.arange(shortlist)})


def blank_specialist(fingerprint):
    pair = np.zeros((1, 576), np.float32), np.zeros((576, 1), np.float32)
    with tempfile.NamedTemporaryFile() as file:
        weights = LoraWeights("llama", 1.0, {"blk.0.attn_q.weight": pair})
        write_specialist(Path(file.name), Card("orders", 1, fingerprint), weights)
        return Path(file.name).read_bytes()


def prepare(home):
    """What no short run would leave: settings, keys, and a policy that has learned."""
    home.mkdir()
    (home / "config.toml").write_text(CONFIG)
    gnusnode("swarm", "init", "--home", home, check=True)
    (reputation := PeerReputation()).reward(Identity().peer_id, 3, 0)
    VersionedJsonFile(home / "reputation.json", dict).write(reputation.dump(0))
    start, learned = Policy.of("default"), Policy.of("default", 3, np.full(SHAPE, 7))
    rollout = PolicyRollout(start, learned, learned, True, [start])
    store.StoredPolicies.of(rollout, CandidatePolicy(learned), ()).save(home)


def live(node, peer_home):
    """Everything that makes a node write a file."""
    home, status = node.home, node.status()
    write_file(home / HEAD, blank_head(status["profile"]["fingerprint"]))
    control(node, "heads/reload")
    control(node, "heads/publish", name="frozen_micro_mtp.general")
    # The peer has no port, so whoever opens this home dials nobody.
    settings = {"model.name": "none", "swarm.key_file": home / "swarm.key"}
    operator_key = home / "swarm.operator.key"
    with Daemon(peer_home, settings, "--bootstrap", node.address):
        eventually(lambda: len(control(node, "swarm/roster")["members"]) == 2)
        revoke = "swarm", "revoke", Identity().peer_id, "--operator-key", operator_key
        gnusnode(*revoke, "--home", home, check=True)
    order = "fleet", "set", "api.max_tokens=500", "--operator-key", operator_key
    gnusnode(*order, "--home", home, check=True)
    eventually((home / "rollout.json").exists)
    operator_key.unlink()
    specialist = blank_specialist(status["profile"]["fingerprint"])
    upload(Home(home), "specialist/import", {"tenant": "kept"}, BytesIO(specialist))
    request = {"messages": [{"role": "user", "content": QUESTION}], "gnus": {"tenant": "kept"}}
    node.http.post("/v1/feedback", json={"request": request, "answer": "Wet."}).raise_for_status()
    for tenant in "default", "kept":
        node.chat(QUESTION, gnus={"tenant": tenant})
    node.chat("Repeat this: one two three, one two three, one two three")
    control(node, "vtg/forget", tenant="gone")
    costs = status["engine"]["costs"] | asdict(COSTS)  # A busy machine's curve is not kept.
    VersionedJsonFile(home / "costs.json", dict).write(costs)


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        prepare(folder / "home")
        with Daemon(folder / "home") as node:
            live(node, folder / "peer")
            (folder / "facts.json").write_text(
                json.dumps(facts_since_first_release(node), indent=2)
            )
        FIXTURES.mkdir(exist_ok=True)
        with tarfile.open(CURRENT, "w:gz") as tar:
            for member in "facts.json", "home":
                tar.add(folder / member, member, filter=anonymous)
    print(f"{CURRENT.name}: {CURRENT.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
