"""Five real daemons learn apart, as three and two, and then meet.

    python -m tests.stress.policy_partition

The partition is a TCP relay on loopback, the only way from one side to the other, that starts to
accept connections when the partition heals. The daemons keep their default pace.
"""

import socket
import socketserver
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.support.daemons import LOOPBACK, Daemon, eventually

SETTINGS = {"policy.start": "fixed", "model.context": 512}
GENERATIONS = 2


class Link(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, address):
        super().__init__(("127.0.0.1", 0), None, bind_and_activate=False)
        self.server_bind()
        parts = address.split("/")
        self.target = "127.0.0.1", int(parts[4])
        self.address = "/".join([*parts[:4], str(self.server_address[1]), *parts[5:]])

    def heal(self):
        self.server_activate()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, near, _):
        with socket.create_connection(self.target) as far:
            threading.Thread(target=pump, args=(far, near), daemon=True).start()
            pump(near, far)


def pump(source, sink):
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)


def states(daemons):
    time.sleep(0.5)  # so that watching does not take the daemons' CPU
    return [daemon.status()["policy"] for daemon in daemons]


def candidates(daemons):
    return {state["candidate"] for state in states(daemons)}


def run(folder, stack):
    def start(name, *bootstrap):
        flags = [flag for address in bootstrap for flag in ("--bootstrap", address)]
        return stack.enter_context(Daemon(folder / name, SETTINGS, "--listen", LOOPBACK, *flags))

    three = [start("a1")]
    three += [start(name, three[0].address) for name in ("a2", "a3")]
    link = stack.enter_context(Link(three[0].address))
    two = [start("b1", link.address)]
    two.append(start("b2", two[0].address, link.address))
    everyone = three + two

    began = time.monotonic()
    for number in range(5):
        for daemon in everyone:
            daemon.chat(f"Repeat this: one {number} two {number} three {number}", max_tokens=16)
    eventually(lambda: min(state["generation"] for state in states(everyone)) >= 1, 180)
    print(f"the first generation closed {time.monotonic() - began:.0f} s after the first request")
    eventually(lambda: min(state["generation"] for state in states(everyone)) >= GENERATIONS, 180)
    assert candidates(three).isdisjoint(candidates(two))
    print(f"apart: {candidates(three)} and {candidates(two)}", flush=True)

    link.heal()
    healed = time.monotonic()
    eventually(lambda: any(len(daemon.status()["peers"]) > 1 for daemon in two), 300)
    print(f"the sides met {time.monotonic() - healed:.1f} s after the partition healed")
    eventually(lambda: len(candidates(everyone)) == 1, 300)
    print(f"one candidate after {time.monotonic() - healed:.1f} s: {candidates(everyone)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as daemons:
        run(Path(temporary), daemons)
