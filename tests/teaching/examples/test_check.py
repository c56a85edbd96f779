from gnusnode.teaching.examples.check import check
from tests.support.examples import calling, example, json_format, tool

FORM = json_format(kind={"enum": ["pub", "cafe", "inn"]})


def records(*kinds):
    return [
        example(f"venue {n}", {"kind": kinds[n % len(kinds)]}, response_format=FORM)
        for n in range(60)
    ]


def test_a_good_file_gets_no_warning():
    good = records("pub", "cafe", "inn")
    assert check([*good, example("VENUE  0", '{"kind":"pub"}', response_format=FORM)]) == []


def test_enum_values_that_no_example_shows_are_named():
    [warning] = check(records("cafe"))
    assert 'kind = "pub" or "inn"' in warning


def test_tools_and_nested_values_that_no_example_shows_are_named():
    tools = [tool("dim", rooms={"items": {"anyOf": [{"$ref": "#/$defs/room"}]}}), tool("heat")]
    room = {"properties": {"floor": {"enum": [1, 2]}, "next": {"$ref": "#/$defs/room"}}}
    tools[0]["function"]["parameters"]["$defs"] = {"room": room}
    answer = calling(dim={"rooms": [{"floor": 1}]})
    warnings = check([example(str(n), answer, tools=tools) for n in range(60)])
    assert "calls heat." in warnings[0]
    assert "dim.rooms.floor = 2." in warnings[1]


def test_one_request_with_two_answers_names_both_lines():
    other = example("Venue 0", {"kind": "inn"}, response_format=FORM)
    [warning] = check([*records("pub", "cafe", "inn"), other])
    assert "<venue 0> and <Venue 0>" in warning


def test_repeats_and_lines_without_answers_do_not_count_as_examples():
    unanswered, few = check([example("same", "yes")] * 60 + [example("open")])
    assert "<open>" in unanswered
    assert "Too few examples: 1," in few


def test_answers_that_their_requests_rule_out_are_named():
    tools = [tool("dim", level={"type": "integer"})]
    bad = [
        example("enum", {"kind": "bar"}, response_format=FORM),
        example("text", "a pub", response_format=FORM),
        example("type", calling(dim={"level": "3"}), tools=tools),
        example("tool", calling(heat={}), tools=tools),
        example("must", "No.", tools=tools, tool_choice="required"),
    ]
    warnings = check([*records("pub", "cafe", "inn"), *bad])
    assert [warning.partition(":")[0] for warning in warnings] == [each.where for each in bad]
