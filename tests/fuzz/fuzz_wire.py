"""Coverage-guided fuzzing of what peers send. It needs `pip install atheris`.

Arguments are libFuzzer's, such as -max_total_time=600. Any error but BadPeer is a finding. The
msgpack parser is C, so coverage guides only the Python around it.
"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["gnusnode"]):
    from gnusnode.fleet import examples
    from gnusnode.fleet.manifest import document
    from gnusnode.fleet.manifest import exchange as manifests
    from gnusnode.fleet.status import messages as status
    from gnusnode.swarm.files import exchange as files
    from gnusnode.swarm.learning import head_offers, policy_gossip
    from gnusnode.swarm.membership import handshake, operators, revocation
    from gnusnode.swarm.membership.roster import Announcement
    from gnusnode.swarm.protocol.address import from_peer
    from gnusnode.swarm.protocol.wire import BadPeer, decode, encode
    from gnusnode.swarm.routing import messages as routing
    from gnusnode.swarm.sync import messages

from dataclasses import is_dataclass

import msgspec

from tests.support.peer_messages import MESSAGES

LIMIT = 1_000_000
MODULES = status, handshake, head_offers, policy_gossip, routing, messages
MODULES += files, document, manifests, examples, operators, revocation


def kinds_in(module):
    for kind in vars(module).values():
        is_struct = isinstance(kind, type) and issubclass(kind, msgspec.Struct)
        if (is_dataclass(kind) or is_struct) and kind.__module__ == module.__name__:
            with suppress(TypeError):  # a dataclass that never travels
                msgspec.msgpack.Decoder(kind)
                yield kind


KINDS = [
    *map(type, MESSAGES),
    *(kind for module in MODULES for kind in kinds_in(module)),
]


def feed(data):
    """The first byte picks the kind of message."""
    kind = KINDS[data[0] % len(KINDS)] if data else KINDS[0]
    with suppress(BadPeer):
        message = decode(data[1:], kind, LIMIT)
        encode(message)
        if isinstance(message, Announcement):
            for address in from_peer(message.addresses):
                assert from_peer([str(address)]) == (address,)


def seeds():
    for index, message in enumerate(MESSAGES):
        yield bytes([index]) + encode(message)
    # The other kinds start from their field names, with a value of each plain type.
    for index, kind in enumerate(KINDS):
        for value in 1, "a", bytes(8), [], {}:
            yield bytes([index]) + encode(
                dict.fromkeys(kind.__match_args__ or kind.__annotations__, value)
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        print(len(KINDS), "kinds of message")
        atheris.Setup([*sys.argv, corpus], feed)
        atheris.Fuzz()
