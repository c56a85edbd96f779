"""Two 1-thread daemons on loopback, with every request sent to the first.

    python -m benchmarks.routing requests.jsonl [--model NAME] [--count N] [--clients N]

It times the requests on one node and on both, then sends them again and kills the peer in the
middle of its answers. It needs two idle cores.
"""

import argparse
import json
import secrets
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.daemons import LOOPBACK, Daemon, eventually


def body_of(request, route):
    return request | {"temperature": 0, "gnus": {"route": route, "learn": False}}


def text_of(part):
    calls = part.get("tool_calls") or []
    return (part.get("content") or "") + "".join(call["function"]["arguments"] for call in calls)


def timed(node, requests, route, clients):
    """The seconds that all took, their texts, and who served each."""

    def ask(request):
        return node.chat([], **body_of(request, route))

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        bodies = list(pool.map(ask, requests))
    texts = [text_of(body["choices"][0]["message"]) for body in bodies]
    return time.perf_counter() - started, texts, [body["gnus"]["node"] for body in bodies]


def streamed(node, request, on_text):
    body, text = body_of(request, "swarm") | {"stream": True}, ""
    with node.http.stream("POST", "/v1/chat/completions", json=body) as response:
        response.raise_for_status()
        for line in filter(lambda line: line.startswith("data: {"), response.iter_lines()):
            chunk = json.loads(line.removeprefix("data: "))
            assert "error" not in chunk, chunk
            text += "".join(text_of(choice["delta"]) for choice in chunk["choices"])
            on_text(request, text)
    return text


def killer(peer, clients):
    """Kills the peer once most clients have some of their answer: more than one node serves."""
    started = set()

    def on_text(request, text):
        if len(text) > 10:
            started.add(id(request))
        if len(started) >= clients * 3 / 4:
            peer.process.kill()

    return on_text


def compare(home, peer, requests, clients):
    peer_id = peer.status()["peer_id"]
    for node in home, peer:
        node.chat("Hello", max_tokens=2, gnus={"learn": False})
    one_s, expected, _ = timed(home, requests, "local_only", clients)
    two_s, texts, servers = timed(home, requests, "swarm", clients)
    print(f"One node: {one_s:.1f} s. Two: {two_s:.1f} s, {one_s / two_s:.2f}x the throughput.")
    there, same = servers.count(peer_id), texts == expected
    print(f"The peer served {there} of {len(requests)}. Same answers: {same}.")
    on_text = killer(peer, clients)
    with ThreadPoolExecutor(clients) as pool:
        texts = list(pool.map(lambda each: streamed(home, each, on_text), requests[:clients]))
    moved, same = home.log.count("peer did not answer"), texts == expected[:clients]
    print(f"Peer killed: {moved} of {len(texts)} answers moved, none lost. Same answers: {same}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requests", type=Path)
    parser.add_argument("--model", default="smollm2-135m")
    parser.add_argument("--count", type=int, default=48)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--max-tokens", type=int, default=48)
    given = parser.parse_args()
    lines = given.requests.read_text().splitlines()[: given.count]
    requests = [json.loads(line)["request"] | {"max_tokens": given.max_tokens} for line in lines]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "key").write_text(secrets.token_hex(32))
        settings = {
            "model.name": given.model,
            "model.context": 4096,
            "swarm.key_file": folder / "key",
        }
        serving = settings | {"swarm.serve_others": "true"}
        with (
            Daemon(folder / "peer", serving, "--listen", LOOPBACK) as peer,
            Daemon(folder / "home", settings, "--bootstrap", peer.address) as home,
        ):
            eventually(lambda: home.status()["peers"])
            compare(home, peer, requests, given.clients)


if __name__ == "__main__":
    main()
