"""Serves a library's answers on a Unix socket, as OpenAI's API does, so it is timed as a server is.

This folder runs in the libraries' environments, which have no gnusnode.
"""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import UnixStreamServer

MAX_TOKENS = 1024  # for a request that names none


@dataclass(frozen=True)
class Request:
    messages: list[dict]
    max_tokens: int
    temperature: float | None  # None leaves the sampling to the library
    seed: int
    schema: dict | None

    @classmethod
    def of(cls, body: dict) -> "Request":
        if body.get("tools"):
            raise ValueError("Tools must come as a schema.")
        return cls(
            body["messages"],
            body.get("max_completion_tokens") or body.get("max_tokens") or MAX_TOKENS,
            body.get("temperature"),
            body.get("seed", 0),
            body.get("response_format", {}).get("json_schema", {}).get("schema"),
        )


@dataclass(frozen=True)
class Answer:
    text: str
    prompt_tokens: int
    tokens: int  # with the one that ended it
    decode_ms: float

    def response(self) -> dict:
        return {
            "choices": [{"message": {"role": "assistant", "content": self.text}}],
            "usage": {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.tokens},
            "timings": {"predicted_ms": self.decode_ms},
        }


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", type=Path)
    parser.add_argument("socket")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--ngram", type=int, default=0, help="turns prompt lookup on")
    parser.add_argument("--draft", type=int, default=4, help="the most tokens that it drafts")
    return parser.parse_args()


def serve(answer: Callable[[Request], Answer], socket: str) -> None:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            """For both /health and /v1/models."""
            self.send(200, {"data": [{"id": "model"}]})

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            try:
                self.send(200, answer(Request.of(body)).response())
            except (ValueError, RuntimeError) as error:
                self.send(400, {"error": {"message": str(error)}})

        def send(self, status: int, body: dict) -> None:
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    UnixStreamServer(socket, Handler).serve_forever()
