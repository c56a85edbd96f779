import json

import trio


def exploding_schema(levels=60):
    """A small schema that takes 2**levels steps to refuse anything."""
    both = lambda level: {"anyOf": [{"$ref": f"#/$defs/{level + 1}"} for _ in range(2)]}  # noqa: E731
    definitions = {str(level): both(level) for level in range(levels)} | {str(levels): False}
    return json.dumps({"$ref": "#/$defs/0", "$defs": definitions})


async def test_a_check_that_would_never_end_fails_and_the_next_one_works(checker):
    found = await checker.check("json", "1", exploding_schema())
    assert not found.ok
    assert (await checker.check("json", "1", '{"type": "integer"}')).ok


async def test_a_pattern_that_backtracks_for_ever_fails(checker):
    schema = json.dumps({"pattern": r"^(a+)+\1$"})
    assert not (await checker.check("json", json.dumps("a" * 200 + "b"), schema)).ok


async def test_a_grammar_that_would_take_minutes_to_compile_is_found_out(checker):
    assert await checker.is_too_costly(f"start: <[100000]> /{'[a-c]?' * 60_000}/")
    assert not await checker.is_too_costly("start: <[100000]> /[a-c]?/")


async def test_a_cancelled_check_leaves_no_reply_for_the_next(checker):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(checker.check, "python", "def")
        await trio.sleep(0.02)
        nursery.cancel_scope.cancel()
    assert (await checker.check("python", "x = 1")).ok


async def test_checks_at_once_each_get_their_own_reply(checker):
    passed = {}

    async def check(number):
        passed[number] = (await checker.check("json", str(number), '{"multipleOf": 2}')).ok

    async with trio.open_nursery() as nursery:
        for number in range(20):
            nursery.start_soon(check, number)
    assert passed == {number: number % 2 == 0 for number in range(20)}


async def test_half_a_character_is_a_finding_and_not_a_fault(checker):
    for language in "json", "python", "sql":
        assert (await checker.check(language, "\ud800", "{}")).failure_kind
