"""How many answers pass `compiler`, without repair and with it.

    python -m benchmarks.repair sql.jsonl code.jsonl [--model NAME] [--count N]

A line of a file is {"request": a chat-completions body}. Repair leaves an answer that passes as it
is, so one greedy run gives both figures.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import trio

from gnusnode.inference.model.loading import load_model
from gnusnode.inference.model.settings import DEFAULT_MODEL, ModelSettings
from tests.support.chat import answer_of, jobs_in, running_chat

AT_ONCE = 6


async def repaired(chat, jobs):
    answers, waiting = [], iter(jobs)

    async def client():
        for job in waiting:
            options = replace(job.options, verify=("compiler",), on_failure="repair", learn=False)
            answers.append(await answer_of(chat, replace(job, options=options)))

    async with trio.open_nursery() as nursery:
        for _ in range(AT_ONCE):
            nursery.start_soon(client)
    return answers


async def measure(model, files, count):
    print("| Requests | Answers | Pass without repair | Pass with repair | Repairs tried |")
    print("|---|---|---|---|---|")
    async with running_chat(model) as chat:
        for file in files:
            answers = await repaired(chat, jobs_in(file, count))
            passing = [answer for answer in answers if answer.verdicts["compiler"].ok]
            at_once = sum(not answer.repairs for answer in passing)
            tried = sum(answer.repairs for answer in answers)
            print(
                f"| {file.name} | {len(answers)} | {at_once} | {len(passing)} | {tried} |",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--count", type=int, default=30)
    given = parser.parse_args()
    model = load_model(ModelSettings(name=given.model, threads=given.threads))
    trio.run(measure, model, given.files, given.count)


if __name__ == "__main__":
    main()
