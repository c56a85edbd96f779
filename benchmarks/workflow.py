"""A tool workflow of three turns, with workflow transitions in the graph against without.

python -m benchmarks.workflow [--set KEY=VALUE]...

The model finds an order, books a courier, then tells the customer. Each tool's result is longer
than any run of tokens that the graph looks back over, and ends differently every time.
"""

import argparse
import json
import tempfile
from contextlib import nullcontext
from pathlib import Path
from random import Random
from unittest.mock import patch

import trio

from gnusnode.base.home import Home
from gnusnode.inference.chat.job import Job, JobOptions
from gnusnode.inference.engine.cost_profiler import load_costs
from gnusnode.inference.engine.request import SamplingParams
from gnusnode.inference.model.messages import Message, Tool
from gnusnode.node.config import load_config
from gnusnode.node.node import open_answerer

WARM, ASKED = 12, 8
NAMES = ("Ada", "Bo", "Chen", "Dara", "Emil", "Farah", "Gus", "Hana")
CITIES = ("Leeds", "Porto", "Graz", "Turku", "Lyon", "Ghent")
ITEMS = ("kettle", "lamp", "jacket", "drill", "printer")
SYSTEM = Message("system", "You handle returns for a shop. Find the order, then book a courier.")


def tool(name, description, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return Tool(name, description, schema)


TOOLS = (
    tool("find_order", "Find an order.", order={"type": "integer"}),
    tool(
        "book_courier", "Book a courier.", city={"type": "string"}, speed={"enum": ["day", "week"]}
    ),
)


async def converse(chat, seed, learn):
    """The answers of the turns that follow a tool's result."""
    dice = Random(seed)
    name, city, item, order = *map(dice.choice, (NAMES, CITIES, ITEMS)), dice.randrange(1000, 9999)
    results = {
        "find_order": {"customer": name, "city": city, "item": item, "paid": dice.random() * 90},
        "book_courier": {"booked": True, "city": city, "parcel": f"{dice.getrandbits(48):x}"},
    }
    messages = [SYSTEM, Message("user", f"I am {name}. I want to return order {order}.")]
    answers = []
    for choice in "required", "required", "none":
        job = Job(
            f"{seed}-{len(answers)}",
            SamplingParams(),
            tuple(messages),
            tools=TOOLS,
            tool_choice=choice,
            parallel_tool_calls=False,
            max_tokens=40,
            options=JobOptions(learn=learn),
        )
        async with chat.answer(job) as events:
            *_, answer = [event async for event in events]
        answers.append(answer)
        messages.append(Message("assistant", answer.content, answer.calls))
        messages += [Message("tool", json.dumps(results[c.name]), (), c.id) for c in answer.calls]
    return answers[1:]


async def serve(home, settings):
    async with open_answerer(home, load_config(home, ["policy.learn=false", *settings])) as chat:
        for seed in range(WARM):
            await converse(chat, seed, learn=True)
        return [a for seed in range(ASKED) for a in await converse(chat, WARM + seed, learn=False)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    settings = parser.parse_args().set
    blind = patch("gnusnode.inference.chat.prompt.scope._tools_that_answered", return_value=[])
    texts = []
    curves = []

    def one_curve(model, path):
        curves.append(curves[0] if curves else load_costs(model, path))
        return curves[0]

    with patch("gnusnode.node.inference.load_costs", one_curve):
        for name, arm in ("without", blind), ("with", nullcontext()):
            with arm, tempfile.TemporaryDirectory() as folder:
                answers = trio.run(serve, Home(Path(folder)), settings)
            texts.append([[token.id for token in answer.tokens] for answer in answers])
            passes = sum(answer.account.passes for answer in answers)
            priced = sum(answer.account.priced_ms for answer in answers)
            wall = sum(answer.timings.decode_ms for answer in answers)
            print(f"{name}: {passes} passes, {priced:.0f} ms priced, {wall:.0f} ms by the clock")
    print("Same answers:", texts[0] == texts[1])


if __name__ == "__main__":
    main()
