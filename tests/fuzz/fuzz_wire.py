"""Coverage-guided fuzzing of what peers send. It needs `pip install atheris`.

Arguments are libFuzzer's, such as -max_total_time=600. Any error but BadPeer is a finding. The
msgpack parser is C, so coverage guides only the Python around it.

There is no list of messages to keep up. Bytes become a message only where its class is passed to a
function, so every class that the swarm's or the fleet's code passes to one is fuzzed.
"""

import ast
import importlib
import inspect
import pkgutil
import re
import sys
import tempfile
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import Path

import atheris
import msgspec
from msgspec import inspect as types

with atheris.instrument_imports(include=["gnusnode"]):
    from gnusnode import fleet, swarm

    MODULES = [
        importlib.import_module(each.name)
        for package in (swarm, fleet)
        for each in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    ]

from gnusnode.fleet.manifest.document import Manifest
from gnusnode.swarm.membership.roster import Announcement
from gnusnode.swarm.protocol.address import from_peer
from gnusnode.swarm.protocol.wire import BadPeer, decode, encode
from tests.support.peer_messages import ALICE, MESSAGES

LIMIT = 1_000_000
TEXTS = "a", "0" * 16, "0" * 64, ALICE.peer_id, ""
VECTORS = [
    bytes.fromhex(text)
    for path in Path(__file__).parents[2].glob("protocols/vectors/*.json")
    for text in re.findall(r'"((?:[0-9a-f]{2})+)"', path.read_text())
]


def kinds_in(module):
    for call in ast.walk(ast.parse(inspect.getsource(module))):
        if not isinstance(call, ast.Call) or ast.unparse(call.func) in ("isinstance", "cast"):
            continue
        for argument in *call.args, *(each.value for each in call.keywords):
            kind = resolve(argument, module)
            if isinstance(kind, type) and (is_dataclass(kind) or issubclass(kind, msgspec.Struct)):
                with suppress(TypeError):  # a dataclass that cannot travel
                    msgspec.msgpack.Decoder(kind)
                    yield kind


def resolve(node, module):
    if isinstance(node, ast.Attribute):
        return getattr(resolve(node.value, module), node.attr, None)
    return getattr(module, node.id, None) if isinstance(node, ast.Name) else None


KINDS = list(dict.fromkeys(kind for module in MODULES for kind in kinds_in(module)))
assert set(KINDS) >= set(map(type, MESSAGES))


def example(shape, filled):
    """A value of that type, so that fuzzing starts behind the checks of its shape."""
    match shape:
        case types.DataclassType() | types.StructType():
            given = (each for each in shape.fields if filled or each.required)
            return {each.encode_name: example(each.type, filled) for each in given}
        case types.UnionType():
            return example(shape.types[0], filled)
        case types.TupleType():
            return [example(each, filled) for each in shape.item_types]
        case types.CollectionType():
            return [example(shape.item_type, filled)] * (shape.min_length or int(filled))
        case types.DictType():
            return {example(shape.key_type, filled): example(shape.value_type, filled)}
        case types.LiteralType():
            return shape.values[0]
        case types.StrType():
            return next((each for each in TEXTS if re.search(shape.pattern or "", each)), "")
        case types.BytesType():
            return bytes(shape.min_length or min(8, shape.max_length or 8))
        case types.IntType() | types.FloatType():
            return max(shape.ge or 0, min(1, shape.le or 1))
        case types.BoolType():
            return filled
    return None


def feed(data):
    """The first byte picks the kind of message."""
    kind = KINDS[data[0] % len(KINDS)] if data else KINDS[0]
    with suppress(BadPeer):
        message = decode(data[1:], kind, LIMIT)
        encode(message)
        use(message)


def use(value):
    """What a node may read of a message that it has accepted."""
    if isinstance(value, tuple):
        for each in value:
            use(each)
    elif is_dataclass(value) or isinstance(value, msgspec.Struct):
        for name in value.__dataclass_fields__ if is_dataclass(value) else value.__struct_fields__:
            use(getattr(value, name))
        for name, member in vars(type(value)).items():
            if isinstance(member, property):
                getattr(value, name)
    if isinstance(value, Announcement):
        for address in from_peer(value.addresses):
            assert from_peer([str(address)]) == (address,)
    if isinstance(value, Manifest):
        value.files()
        value.plan(ALICE.peer_id, ["a"])


def seeds(kind):
    yield from (encode(each) for each in MESSAGES if type(each) is kind)
    yield from [each for each in VECTORS if is_accepted(each, kind)][:4]
    yield from (encode(example(types.type_info(kind), filled)) for filled in (False, True))


def is_accepted(seed, kind):
    with suppress(BadPeer):
        return decode(seed, kind, LIMIT) is not None
    return False


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for index, kind in enumerate(KINDS):
            for number, seed in enumerate(seeds(kind)):
                Path(corpus, f"{index}-{number}").write_bytes(bytes([index]) + seed)
            valid = any(is_accepted(seed, kind) for seed in seeds(kind))
            print(f"{kind.__module__}.{kind.__name__}{'' if valid else ' (no seed is valid)'}")
        print(len(KINDS), "kinds of message", flush=True)
        atheris.Setup([*sys.argv, corpus], feed)
        atheris.Fuzz()
