from contextlib import closing

import pytest
import trio

from gnusnode.teaching.examples.client import ChatClient, ServerAsker
from gnusnode.teaching.examples.evaluation import Share, evaluate
from gnusnode.teaching.examples.report import as_json, as_text
from tests.support.examples import example, saying, scripted_server


def evaluated(examples, respond, owner="somebody", **options):
    with scripted_server(respond, owner) as (url, received), closing(ChatClient(url)) as client:
        ask = ServerAsker(client, **options)
        report = trio.run(lambda: evaluate(ask, examples, clients=2))
    return report, [body for body, _ in received]


@pytest.mark.parametrize(
    ("right", "total", "interval"),
    [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (29, 29, (0.883, 1))],
)
def test_the_interval_is_wilsons(right, total, interval):
    assert Share(right, total).interval == pytest.approx(interval, abs=1e-4)


def test_fields_confusions_and_refusals_are_counted():
    examples = [example(text, {"kind": "pub", "name": text}) for text in "abcd"]
    kinds = {"a": "pub", "b": "inn", "c": "inn"}
    report, _ = evaluated(
        examples, lambda text: saying({"kind": kinds[text], "name": text}) if text in kinds else 400
    )
    assert report.right == Share(1, 4)
    assert report.fields() == {"kind": Share(1, 3), "name": Share(3, 3)}
    figures = as_json(report)
    assert figures["confusions"] == [
        {"field": "kind", "wanted": '"pub"', "got": '"inn"', "count": 2}
    ]
    assert (figures["refused"], figures["confidence"]) == (1, None)
    assert [answer["wrong_fields"] for answer in figures["answers"]] == [[], ["kind"], ["kind"], []]
    assert '2 x kind: "inn" for "pub"' in as_text(report)


def test_confidence_is_compared_with_what_was_right():
    def respond(text):
        gnus = {"confidence": float(text), "specialist": {"name": "shop", "version": 2}}
        return {"choices": [{"message": saying("yes")}], "gnus": gnus}

    wanted = {"0.2": "no", "0.95": "yes", "0.5": "yes", "0.9": "no", "0.8": "yes", "0.1": "no"}
    report, _ = evaluated([example(*pair) for pair in wanted.items()], respond)
    assert (report.surer_half(), report.sure()) == (Share(2, 3), Share(1, 2))
    assert "The specialist shop v2 gave 6" in as_text(report)


def test_a_request_goes_as_it_stands_and_a_node_is_told_not_to_learn():
    case = example("?", "yes", model="retired", stream=True, gnus={"role": "code"})
    messages = case.request["messages"]
    _, [theirs] = evaluated([case], saying)
    assert theirs == {"messages": messages, "model": "big"}
    _, [ours] = evaluated([case], saying, "gnusnode", gnus={"learn": False, "specialist": False})
    assert ours == theirs | {"gnus": {"role": "code", "learn": False, "specialist": False}}
    _, [listed] = evaluated([example("?", "yes", model="small")], saying)
    assert listed["model"] == "small"


def test_a_server_that_is_busy_at_times_loses_no_point():
    script = {"a": [529, 524], "b": [429, 429, 429], "c": [None], "d": [500, 408, 503]}
    report, _ = evaluated(
        [example(text, text) for text in script],
        lambda text: script[text].pop() if script[text] else saying(text),
    )
    assert (report.right, report.outages) == (Share(4, 4), [])


def test_a_server_that_stays_down_is_given_up_and_its_answers_are_kept():
    examples = [example(text, "yes") for text in ["yes", "no", *map(str, range(40))]]
    report, bodies = evaluated(examples, lambda text: 503 if text.isdigit() else saying(text))
    assert (report.right, len(report.outages)) == (Share(1, 2), 40)
    assert len({body["messages"][0]["content"] for body in bodies}) < 15
    assert "Not answered, so not counted: 40. The first: 503" in as_text(report)
