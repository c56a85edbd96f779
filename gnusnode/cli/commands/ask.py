"""`gnusnode ask`: one question, to the daemon if there is one, or else to the model itself."""

import json
import os
import sys
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer

from gnusnode.base.constants import DRAFTERS, Json
from gnusnode.base.errors import GnusError, explained
from gnusnode.base.home import Home
from gnusnode.cli import client
from gnusnode.cli.options import HomeOption, SetOption, with_flags
from gnusnode.cli.terminal import escape_controls

_COLOURS = dict(zip(DRAFTERS, ("blue", "green", "magenta", "yellow", "cyan", "red"), strict=True))


def ask(
    question: Annotated[
        list[str] | None, typer.Argument(help="The question. Default: standard input.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    specialist: Annotated[
        str | None, typer.Option(metavar="NAME", help="Ask this specialist, which knows its job.")
    ] = None,
    schema: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A JSON Schema for the answer.")
    ] = None,
    temperature: Annotated[float, typer.Option(help="0 always picks the likeliest token.")] = 0,
    seed: Annotated[int | None, typer.Option(help="Makes a sampled answer repeatable.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Default: api.max_tokens.")] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Colour each token by the drafter that proposed it.")
    ] = False,
    model: Annotated[
        str | None, typer.Option(metavar="NAME|FILE", help="The model, if no daemon is running.")
    ] = None,
    home: HomeOption = None,
    overrides: SetOption = None,
) -> None:
    """Ask the model, with a daemon or without. It is greedy by default, and prints control
    characters as escapes.
    """
    messages = [{"role": "system", "content": system}] if system else []
    body = {
        "messages": [*messages, {"role": "user", "content": _question(question)}],
        "response_format": _response_format(schema) if schema else None,
        "temperature": temperature,
        "seed": seed,
        "max_tokens": max_tokens,
        "stream": True,
        "gnus": {"explain": explain, "specialist": specialist},
    }
    flags = with_flags(overrides, {"model.name": model})
    by_daemon = client.chat(Home.find(home), body, _Printer(explain).show, flags)
    if by_daemon and flags:
        typer.echo("A daemon answered, so --model and --set did not apply.", err=True)


def _question(words: list[str] | None) -> str:
    if words and words != ["-"]:
        text = os.fsencode(" ".join(words)).decode(errors="replace")
    else:
        text = "" if sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig", "replace")
    if not text.strip():
        raise GnusError('There is no question. Try: gnusnode ask "Why is the sky blue?"')
    return text.strip()


def _response_format(path: Path) -> Json:
    try:
        with explained(f"Cannot read {path}", GnusError):
            schema = json.loads(path.read_bytes())
    except ValueError as error:
        raise GnusError(f"{path} is not JSON: {error}.") from None
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


class _Printer:
    """The answer goes to standard output, and everything about it to standard error."""

    def __init__(self, explain: bool) -> None:
        self._explain = explain
        wanted = sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR"))
        self._colour = wanted and not os.environ.get("NO_COLOR")

    def show(self, chunk: Json) -> None:
        choice = chunk["choices"][0]
        if self._explain:
            for drafter, tokens in groupby(choice["tokens"], lambda token: token["drafter"]):
                self._write(
                    self._mark(escape_controls("".join(t["text"] for t in tokens)), drafter)
                )
        else:
            self._write(escape_controls(choice["delta"].get("content") or ""))
        for call in () if self._explain else choice["delta"].get("tool_calls") or ():
            self._write_call(call["index"], call["function"])
        if choice["finish_reason"]:
            self._write("\n")
            for note in self._notes(choice["finish_reason"], chunk["gnus"], chunk["timings"]):
                typer.echo(note, err=True, color=self._colour)

    def _write(self, text: str) -> None:
        typer.echo(text, nl=False, color=self._colour)

    def _write_call(self, index: int, part: Json) -> None:
        """A line for each call: the tool's name, and then the arguments."""
        if part.get("name"):
            self._write(("\n" if index else "") + escape_controls(part["name"]) + " ")
        self._write(escape_controls(part.get("arguments") or ""))

    def _mark(self, text: str, drafter: str | None) -> str:
        if drafter not in _COLOURS or not text:
            return text
        return typer.style(text, _COLOURS[drafter]) if self._colour else f"[{drafter}:{text}]"

    def _notes(self, reason: str, gnus: Json, timings: Json) -> list[str]:
        notes = ["Cut off. --max-tokens allows a longer answer."] if reason == "length" else []
        notes += [
            f"The {name} check failed: {escape_controls(verdict['detail'])}"
            for name, verdict in gnus["verdicts"].items()
            if not verdict["ok"]
        ]
        if "confidence" in gnus:
            notes.append(f"Confidence: {gnus['confidence']:.2f}")
        if self._explain:
            notes.append(
                f"\n{timings['predicted_n']} tokens in {gnus['passes']} passes, "
                f"{timings['predicted_per_second']:.0f} tokens/s"
            )
            notes += [
                f"  {typer.style(name.ljust(17), _COLOURS.get(name))}"
                f"{tally['accepted']} of {tally['drafted']} accepted"
                for name, tally in gnus["by_drafter"].items()
            ]
        return notes
