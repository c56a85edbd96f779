from dataclasses import replace

import pytest

from gnusnode.base.constants import ROLES
from gnusnode.inference.chat.roles import role_of, verifiers_of
from gnusnode.inference.model.messages import Tool
from gnusnode.inference.policy.decisions import ROLE_ROWS
from tests.support.chat import job_for

TOOLS = (Tool("ping", "", {}),)
GROUNDED = job_for("Who won?", "Answer only from the given context. Context: Ines won.")


@pytest.mark.parametrize(
    ("job", "role"),
    [
        (job_for("Hello", schema={"type": "object"}), "formatter"),
        (job_for("List three towns as YAML."), "formatter"),
        (job_for("Write a function.", tools=TOOLS), "tool_support"),
        (job_for("Hello", tools=TOOLS, tool_choice="none"), "primary_draft"),
        (job_for("Fix this.\n```go\nfunc f() {}\n```"), "code"),
        (job_for("How many?", "Use these.\nCREATE TABLE t (a INT);" + " " * 5000), "code"),
        (replace(job_for(""), messages=(), prompt="def add(a, b):"), "code"),
        (job_for("2 + 2 = 5. Is this statement true?"), "verifier"),
        (GROUNDED, "grounding"),
        (job_for("A long story. " * 500 + "Summarise it."), "synthesizer"),
        (job_for("What is the dress code at a wedding?"), "primary_draft"),
        (job_for("Write Python.", role="synthesizer"), "synthesizer"),
    ],
)
def test_the_role_is_inferred_unless_it_is_named(job, role):
    assert role_of(job) == role


def test_only_a_named_role_may_cost_another_model_pass():
    assert verifiers_of(GROUNDED, "grounding") == ()
    assert verifiers_of(job_for("Who won?", role="grounding"), "grounding") == ("verifier_elm",)


def test_a_schema_and_tools_are_checked_in_any_role_unless_the_job_lists_its_verifiers():
    job = job_for("Hello", schema={}, tools=TOOLS, role="primary_draft")
    assert verifiers_of(job, "primary_draft") == ("schema", "tool_dry_run")
    assert verifiers_of(job_for("Hello", schema={}, verify=()), "formatter") == ()


def test_depths_fall_in_the_specifications_order():
    depth = {role: ROLE_ROWS[role].depth for role in ROLES}
    short = [depth[role] for role in ("tool_support", "primary_draft", "synthesizer")]
    assert depth["formatter"] > depth["code"] > max(short)
    assert min(short) > max(depth["verifier"], depth["grounding"])
