"""Real daemons learn over real gossip, and an operator steers one."""

import json
import time

from gnusnode.inference.policy.weights import Policy
from tests.support.daemons import LOOPBACK, eventually
from tests.support.operators import run

SETTINGS = {"policy.start": "fixed", "policy.generation_s": 1.5, "policy.cpu_share": 1}
START = Policy.of("fixed").hash


def repeat(daemon, number, **fields):
    words = " ".join(f"{word} {number}" for word in ("red", "green", "blue", "black", "white"))
    return daemon.chat(f"Repeat this: {words}", max_tokens=14, **fields)


def test_two_daemons_learn_one_policy_through_several_generations(start_daemon):
    first = start_daemon(SETTINGS, "--listen", LOOPBACK)
    second = start_daemon(SETTINGS, "--bootstrap", first.address)
    answer = repeat(first, 1000, gnus={"learn": False})
    served = iter(range(1000))

    def learned():
        ours, theirs = (daemon.status()["policy"] for daemon in (first, second))
        together = any(record["signers"] == 2 for record in ours["history"])
        if together and ours["generation"] >= 4 and ours["hash"] != START:
            return ours["candidate"] == theirs["candidate"]
        repeat(second if (number := next(served)) % 3 == 2 else first, number)
        time.sleep(0.1)  # a node learns only when it is idle
        return False

    eventually(learned, 200)

    def policy(*arguments):
        return run("policy", *arguments, "--home", first.home).stdout

    assert "pinned" in policy("pin", "candidate")
    active = first.status()["policy"]["hash"]
    again = repeat(first, 1000, gnus={"learn": False})
    assert again["gnus"]["policy_hash"] == active != answer["gnus"]["policy_hash"]
    assert again["choices"] == answer["choices"]
    assert f"Policy {active[:12]} is in use" in policy("show")
    assert "promoted" in policy("history")
    policy("rollback")
    assert json.loads(policy("show", "--json"))["hash"] != active
