"""How far each precision's predictions are from the first model's.

    python -m benchmarks.precision smollm2-360m:f16 smollm2-360m:q5_0 --requests FILE...

The text is the first request of each file, in the chat format, with the reference's own answer.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.table import Table

from gnusnode.base.constants import MB
from gnusnode.inference.model.forward import Floats, Row
from gnusnode.inference.model.loading import Model, load_model
from gnusnode.inference.model.messages import Message
from gnusnode.inference.model.settings import ModelSettings
from tests.support.engines import prompt_of


def first_conversation(file: Path) -> list[Message]:
    line = json.loads(file.read_text(encoding="utf-8-sig").splitlines()[0])
    return [Message(m["role"], m["content"]) for m in line.get("request", line)["messages"]]


def log_probabilities(model: Model, sequence: int, tokens: list[int]) -> Floats:
    rows = [Row(token, position, (sequence,), True) for position, token in enumerate(tokens)]
    step = model.runtime.max_scored
    passes = [
        model.runtime.run(rows[i : i + step]).logits.copy() for i in range(0, len(rows), step)
    ]
    return normalised(np.concatenate(passes))


def normalised(logits: Floats) -> Floats:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def answer(model: Model, texts: list[list[int]], length: int) -> list[Floats]:
    """Extend all texts greedily, in shared passes. Returns what was predicted at each position."""
    predicted = [list(log_probabilities(model, i, text)) for i, text in enumerate(texts)]
    for _ in range(length):
        rows = []
        for i, text in enumerate(texts):
            if (token := int(predicted[i][-1].argmax())) not in model.stop_tokens:
                rows.append(Row(token, len(text), (i,), True))
                text.append(token)
        if not rows:
            break
        for row, line in zip(rows, normalised(model.runtime.run(rows).logits), strict=True):
            predicted[row.sequences[0]].append(line)
    return [np.stack(lines) for lines in predicted]


def compare(model: Model, texts: list[list[int]], reference: list[Floats]) -> tuple[Floats, Floats]:
    """For each position: the KL divergence, and whether the likeliest token is the same."""
    divergence, agreement = [], []
    for text, expected in zip(texts, reference, strict=True):
        got = log_probabilities(model, 0, text)
        model.runtime.truncate(0, 0)
        divergence.append((np.exp(expected) * (expected - got)).sum(axis=1))
        agreement.append(expected.argmax(axis=1) == got.argmax(axis=1))
    return np.concatenate(divergence), np.concatenate(agreement)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference")
    parser.add_argument("candidates", nargs="+")
    parser.add_argument("--requests", type=Path, nargs="+", required=True)
    parser.add_argument("--answer-tokens", type=int, default=80)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()

    model = load_model(ModelSettings(name=options.reference, threads=options.threads))
    texts = [prompt_of(model.template, first_conversation(file)) for file in options.requests]
    prompt_lengths = [len(text) for text in texts]
    reference = answer(model, texts, options.answer_tokens)
    model.runtime.close()
    in_answer = np.concatenate(
        [np.arange(len(text)) >= n - 1 for text, n in zip(texts, prompt_lengths, strict=True)]
    )

    title = f"{len(in_answer)} tokens, {in_answer.sum()} of them in answers"
    table = Table("Model", "MB", "KL", "KL in answers", "Same first choice", title=title)
    for name in options.candidates:
        model = load_model(ModelSettings(name=name, threads=options.threads))
        divergence, agreement = compare(model, texts, reference)
        model.runtime.close()
        figures = f"{divergence.mean():.4f}", f"{divergence[in_answer].mean():.4f}"
        table.add_row(name, f"{model.size_bytes / MB:.0f}", *figures, f"{agreement.mean():.1%}")
    Console().print(table)


if __name__ == "__main__":
    main()
