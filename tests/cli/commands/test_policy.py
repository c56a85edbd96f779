from gnusnode.base.constants import ROLES
from gnusnode.cli.commands.policy import describe, format_history
from gnusnode.node.admin.policy import policy_controls
from tests.support.daemons import gnusnode
from tests.support.traces import policy_service


def record(generation, speed, promoted):
    speeds = {"candidate": speed, "active": speed, "start": 2.0}
    return {"generation": generation, "hash": "a" * 32, "signers": 3, "promoted": promoted} | speeds


async def test_a_new_node_says_what_it_would_do_for_each_role(tmp_path):
    text = "\n".join(describe(await policy_controls(policy_service(tmp_path))["policy/show"]({})))
    assert "the `fixed` start" in text
    assert text.count("up to 4 guesses deep") == text.count("a 90% chance") == len(ROLES)


def test_the_plot_puts_each_generation_at_its_gain():
    lines = format_history([record(1, 2.0, False), record(2, 2.4, True)])
    assert " +20.0% | *" in lines
    assert "  +0.0% |." in lines


def test_with_no_history_it_says_why():
    assert "requests" in format_history([])[0]


def test_with_no_node_it_says_how_to_start_one(tmp_path):
    result = gnusnode("policy", "show", "--home", tmp_path)
    assert (result.returncode, "gnusnode run" in result.stderr) == (1, True)
