"""The verifiers and each choice on failure, against real wrong answers of the real model."""

import json
from dataclasses import replace

import pytest

from gnusnode.base.errors import BadRequest, VerificationFailed
from gnusnode.inference.drafters.vtg_lookup import VtgLookup
from gnusnode.inference.model.messages import Tool
from gnusnode.inference.vtg.graph import Graph
from gnusnode.inference.vtg.settings import VtgSettings
from gnusnode.inference.vtg.types import EdgeKind
from tests.support.chat import TENANTS, answer_of, events_of, job_for, running_chat

# Three flips of a coin cannot all differ, and no grammar enforces `uniqueItems`.
FLIPS = {"type": "array", "items": {"enum": ["heads", "tails"]}, "minItems": 3, "maxItems": 3}
IMPOSSIBLE = job_for("List three coin flips as JSON.", schema=FLIPS | {"uniqueItems": True})

PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
DELETE = Tool("delete_file", "Delete a file.", PATH | {"additionalProperties": False})
NOT_IN_ETC = {"delete_file": ("grep", "-qv", "/etc/")}

TABLE = "Reply with one SQLite query only.\nCREATE TABLE staff (pay INT);"
WRONG_TABLE = job_for(
    "Write a SQL query that selects the salary from the employees table.", TABLE, max_tokens=40
)


def choosing(job, on_failure, **fields):
    return replace(job, options=replace(job.options, on_failure=on_failure), **fields)


def deletion(path, **fields):
    once = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 48}
    return job_for(f"Delete {path}", **{"tools": (DELETE,)} | once | fields)


def fails_at_first(folder):
    """A dry run that refuses its odd-numbered runs, whatever the model writes."""
    return (
        "sh",
        "-c",
        'rm "$0" 2>/dev/null || { touch "$0"; echo locked; exit 1; }',
        f"{folder}/x",
    )


async def test_schema_catches_what_the_grammar_cannot_enforce(model):
    finished = []
    async with running_chat(model, finished=finished) as chat:
        wrong = await answer_of(chat, IMPOSSIBLE)
        right = await answer_of(chat, replace(IMPOSSIBLE, schema=FLIPS))
    assert (wrong.role, wrong.finish_reason) == ("formatter", "stop")
    assert not wrong.verdicts["schema"].ok and "non-unique" in wrong.verdicts["schema"].detail
    assert right.verdicts["schema"].ok
    assert [each.verified.shareable for each in finished] == [False, True]
    assert [each.outcome.verdicts for each in finished] == [{"schema": False}, {"schema": True}]


async def test_compiler_catches_a_query_of_a_table_that_the_prompt_lacks(model):
    async with running_chat(model) as chat:
        answer = await answer_of(chat, WRONG_TABLE)
    assert answer.role == "code"
    assert not answer.verdicts["compiler"].ok and "no such" in answer.verdicts["compiler"].detail


@pytest.mark.parametrize("stream", [False, True])
async def test_a_call_that_fails_its_dry_run_never_reaches_the_client_as_a_call(model, stream):
    async with running_chat(model, dry_runs=NOT_IN_ETC) as chat:
        deltas, refused = await events_of(chat, deletion("/etc/passwd", stream=stream))
        allowed = await answer_of(chat, deletion("scratch.txt", stream=stream))
    assert not refused.verdicts["tool_dry_run"].ok
    assert not refused.calls and not any(delta.calls for delta in deltas)
    assert (refused.ending, refused.content) == ("content_filter", "")
    assert "/etc/passwd" in refused.withheld[0].arguments
    assert allowed.verdicts["tool_dry_run"].ok and allowed.finish_reason == "tool_calls"


async def test_a_schema_check_that_cannot_run_costs_neither_the_call_nor_its_dry_run(model):
    unusable = replace(DELETE, parameters=PATH | {"not": {"pattern": r"\p{Nothing}"}})
    async with running_chat(model, dry_runs=NOT_IN_ETC) as chat:
        allowed = await answer_of(chat, choosing(deletion("a.txt", tools=(unusable,)), "error"))
        refused = await answer_of(chat, deletion("/etc/passwd", tools=(unusable,)))
        cut = await answer_of(chat, deletion("a.txt", tools=(unusable,), max_tokens=11))
    assert allowed.calls and "Not checked" in allowed.verdicts["tool_dry_run"].detail
    assert not allowed.verdicts["tool_dry_run"].ok
    assert not refused.calls and not cut.calls
    assert (cut.ending, cut.content, cut.withheld[0].name) == ("length", "", "delete_file")


async def test_a_grammar_with_patterns_is_tried_once_and_refused_if_it_is_too_costly(model):
    tried = []

    async def is_too_costly(grammar):
        tried.append(grammar)
        return len(tried) > 1

    def word(**limits):
        return job_for("A word.", schema={"type": "string", "maxLength": 1} | limits)

    async with running_chat(model) as chat:
        chat.verifier_runner.checker.is_too_costly = is_too_costly
        for asked in word(), word(pattern="^a"), word(pattern="^a"):
            assert (await answer_of(chat, asked)).finish_reason == "stop"
        with pytest.raises(BadRequest, match="too much time or memory"):
            await answer_of(chat, word(pattern="^b"))


async def test_a_call_that_was_cut_short_is_not_mended_into_a_good_one(model):
    async with running_chat(model, retries=0) as chat:
        whole = await answer_of(chat, deletion("/home/ines/old/notes.txt"))
        job = deletion("/home/ines/old/notes.txt", max_tokens=len(whole.tokens) - 4)
        cut = await answer_of(chat, choosing(job, "repair"))
    assert (cut.calls, cut.finish_reason, cut.repairs) == ((), "length", 0)


@pytest.mark.parametrize(("threshold", "ok"), [(0.0, True), (1.0, False)])
async def test_verifier_elm_holds_the_models_own_probability_to_the_threshold(model, threshold, ok):
    """How well a model judges is a measurement: see benchmarks/judge.py."""
    finished = []
    async with running_chat(model, finished=finished, judge_threshold=threshold) as chat:
        answer = await answer_of(chat, job_for("What is 2 plus 2?", role="grounding", max_tokens=9))
    question, _ = (model.tokenizer.decode(each.verified.tokens) for each in finished)
    assert "What is 2 plus 2?" in question and answer.content in question
    verdict = answer.verdicts["verifier_elm"]
    assert verdict.ok == ok and "Not checked" not in verdict.detail


async def test_error_streams_the_text_and_then_raises(model):
    deltas = []
    async with running_chat(model) as chat:
        with pytest.raises(VerificationFailed, match=r"schema.*non-unique"):
            async with chat.answer(choosing(IMPOSSIBLE, "error", stream=True)) as events:
                async for delta in events:
                    deltas.append(delta)
    assert len(json.loads("".join(delta.content for delta in deltas))) == 3


async def test_repair_mends_json_that_was_cut_short(model):
    job = job_for("Describe a cat as JSON.", schema={"type": "object"}, max_tokens=10, stream=True)
    async with running_chat(model) as chat:
        cut, mended = await answer_of(chat, job), await answer_of(chat, choosing(job, "repair"))
    assert not cut.verdicts["schema"].ok
    assert mended.verdicts["schema"].ok and mended.repairs == 1
    assert json.loads(mended.content) and mended.finish_reason == "length"


async def test_repair_gives_up_after_its_retries_and_files_no_correction(model, tmp_path):
    graph = Graph(tmp_path, VtgSettings(), model.fingerprint, TENANTS)
    finished = []
    async with running_chat(model, learn=graph.learn, finished=finished, retries=2) as chat:
        answer = await answer_of(chat, choosing(IMPOSSIBLE, "repair", stream=True))
        await chat.engine.forget("default")  # waits until the graph has learned
    assert answer.repairs == 2 and not answer.verdicts["schema"].ok
    assert len(finished) == 3 and len({each.verified.conversation for each in finished}) == 1
    assert "non-unique" in model.tokenizer.decode(finished[1].verified.tokens)
    assert graph.stats().by_kind[EdgeKind.VERIFIER_CORRECTION.name.lower()].edges == 0
    graph.close()


async def test_a_retry_that_passes_is_filed_as_a_correction(model, tmp_path):
    graph = Graph(tmp_path / "vtg", VtgSettings(), model.fingerprint, TENANTS)
    drafters = [VtgLookup(graph, model.tokenizer)]
    dry_runs = {"delete_file": fails_at_first(tmp_path)}
    async with running_chat(model, drafters=drafters, learn=graph.learn, dry_runs=dry_runs) as chat:
        answer = await answer_of(chat, choosing(deletion("notes.txt"), "repair", stream=True))
        await chat.engine.forget("default")
    assert answer.repairs == 1 and answer.verdicts["tool_dry_run"].ok and answer.calls
    assert graph.stats().by_kind[EdgeKind.VERIFIER_CORRECTION.name.lower()].edges > 0
    graph.close()


async def test_a_resumed_job_streams_only_what_the_client_lacks(model):
    job = job_for("Count from one to twenty.", stream=True, max_tokens=10, stop=(" zebra",))
    async with running_chat(model) as chat:
        deltas, whole = await events_of(chat, job)
        for had in 1, len(deltas):
            resume = tuple(token.id for delta in deltas[:had] for token in delta.tokens)
            rest, answer = await events_of(chat, replace(job, resume=resume))
            assert "".join(delta.content for delta in deltas[:had] + rest) == whole.content
            assert answer.content == whole.content


async def test_a_node_refuses_roles_that_it_does_not_serve_yet_judges_its_own_answers(model):
    async with running_chat(model, roles=("grounding",)) as chat:
        with pytest.raises(BadRequest, match="role code, and this node serves only: grounding"):
            await answer_of(chat, WRONG_TABLE)
        answer = await answer_of(chat, job_for("What is 2 plus 2?", role="grounding", max_tokens=4))
    assert "Not checked" not in answer.verdicts["verifier_elm"].detail


def test_a_daemon_takes_commands_and_a_second_judge_from_its_configuration(
    start_daemon, new_home, model_file
):
    home = new_home()
    (home / "config.toml").write_text('[verify.compilers.sql]\ncommand = ["false"]\n')
    node = start_daemon({"verify.judge": model_file}, home=home)
    options = {"verify": ["compiler", "verifier_elm"]}
    body = node.chat("Write a SQL query that selects all users.", gnus=options, max_tokens=40)
    verdicts = body["gnus"]["verdicts"]
    assert not verdicts["compiler"]["ok"] and "status 1" in verdicts["compiler"]["detail"]
    assert "fit" in verdicts["verifier_elm"]["detail"]
    assert node.stop() == 0
