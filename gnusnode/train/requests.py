"""Requests to distil from, as the jobs that the API would make of them."""

import codecs
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from gnusnode.api.bodies import read_body, read_json
from gnusnode.api.openai import schemas
from gnusnode.api.openai.to_jobs import RequestDefaults, parse_chat, parse_completion
from gnusnode.chat.job import Job
from gnusnode.config import Config
from gnusnode.constants import MB
from gnusnode.errors import BadRequest, GnusError

MAX_REQUESTS = 20_000  # from one file
MAX_LINE = 4 * MB
MAX_ANSWER = 256  # tokens. Many short answers teach more than a few long ones


def read_requests(path: Path) -> Iterator[tuple[str, bytes]]:
    """Each line that is not blank, up to the limit, with its name for an error."""
    try:
        with open(path, "rb") as file:
            lines = iter(partial(file.readline, MAX_LINE + 1), b"")
            yield from islice(_named(lines, path), MAX_REQUESTS)
    except OSError as error:
        raise GnusError(f"Cannot read {path}: {error.strerror}.") from None


def _named(lines: Iterable[bytes], path: Path) -> Iterator[tuple[str, bytes]]:
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE:
            raise GnusError(f"{path}, line {number}: It is longer than {MAX_LINE // MB} MB.")
        if body := line.removeprefix(codecs.BOM_UTF8).strip():
            yield f"{path}, line {number}", body


def jobs_of(lines: Iterable[tuple[str, bytes]], config: Config, tenant: str) -> list[Job]:
    """A line is a request's body, or holds one under `request`. It is greedy unless it says not."""
    terms = RequestDefaults(tenant, config.api, replace(config.model, temperature=0))
    jobs = []
    for name, line in lines:
        try:
            jobs.append(_job(line, terms))
        except BadRequest as error:
            raise GnusError(f"{name}: {error}") from None
    return jobs


def _job(line: bytes, terms: RequestDefaults) -> Job:
    given = read_json(line)
    body = given.get("request", given)
    text = json.dumps(body).encode()
    if isinstance(body, dict) and "prompt" in body:
        job = parse_completion(read_body(schemas.CompletionRequest, text), terms).jobs[0]
    else:
        job = parse_chat(read_body(schemas.ChatRequest, text), terms).jobs[0]
    return replace(job, stream=False, max_tokens=min(job.max_tokens or MAX_ANSWER, MAX_ANSWER))
