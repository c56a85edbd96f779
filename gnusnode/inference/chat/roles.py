"""Which role a job has, and which verifiers will judge it."""

import re

from gnusnode.base.constants import VERIFIERS, Role, VerifierName
from gnusnode.inference.chat.job import Job
from gnusnode.inference.policy.decisions import ROLE_ROWS

SCANNED_LENGTH = 600  # characters read at each end of a message: instructions stand first or last

# The first that matches wins. Verifier and grounding draft little, so their cues are narrow.
_CUES: dict[Role, re.Pattern[str]] = {
    "code": re.compile(
        r"```(?!json|text|markdown)\w|\bdef \w+\(|\b(?:sql|sqlite|python|javascript|typescript"
        r"|create table|programmer|code (?:block|editor)|write a (?:function|program|script))\b"
    ),
    "formatter": re.compile(r"\b(?:json|yaml|csv|xml)\b"),
    "verifier": re.compile(
        r"\b(?:you are an? (?:verifier|judge|grader)|fact-check"
        r"|is (?:this|the) (?:answer|statement|claim) (?:correct|true))\b"
    ),
    "grounding": re.compile(
        r"\b(?:only (?:from|on|using)|(?:use|using) only) the (?:\w+ )?"
        r"(?:context|documents?|sources?|passages?|evidence)\b"
    ),
    "synthesizer": re.compile(
        r"\b(?:summari[sz]e|synthesi[sz]e|reconcile|(?:combine|merge) (?:these|the following))\b"
    ),
}


def role_of(job: Job) -> Role:
    """The role that the job names, else the one that its shape or its instructions suggest."""
    if job.options.role is not None:
        return job.options.role
    if job.may_call:
        return "tool_support"
    if job.schema is not None:
        return "formatter"
    words = _instructions(job).lower()
    return next((role for role, cue in _CUES.items() if cue.search(words)), "primary_draft")


def verifiers_of(job: Job, role: Role) -> tuple[VerifierName, ...]:
    """Cheapest first. A schema and tools are always checked, unless the job lists its own."""
    if job.options.verify is not None:
        return tuple(name for name in VERIFIERS if name in job.options.verify)
    wanted = set(ROLE_ROWS[role].verifiers)
    if job.options.role is None:
        wanted.discard("verifier_elm")  # a guess about the role must not cost a model pass
    if job.schema is not None:
        wanted.add("schema")
    if job.may_call:
        wanted.add("tool_dry_run")
    return tuple(name for name in VERIFIERS if name in wanted)


def _instructions(job: Job) -> str:
    system = next((each.content for each in job.messages if each.role == "system"), "")
    user = next((each.content for each in reversed(job.messages) if each.role == "user"), "")
    texts = (system, user, job.prompt if isinstance(job.prompt, str) else "")
    return "\n".join(
        text
        if len(text) <= 2 * SCANNED_LENGTH
        else f"{text[:SCANNED_LENGTH]}\n{text[-SCANNED_LENGTH:]}"
        for text in texts
    )
