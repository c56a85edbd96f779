"""Real hosts answer the operator's orders for their examples, and nobody else's."""

import json
import secrets
from io import BytesIO

import pytest

from gnusnode.base.constants import MB
from gnusnode.base.errors import SettingError
from gnusnode.base.home import Home
from gnusnode.base.tenants import Tenant
from gnusnode.fleet.examples import (
    EXAMPLES,
    MAX_HOPS,
    MAX_PAGES,
    PAGE_BYTES,
    ExampleExchange,
    Order,
    RoutedOrder,
    open_boxes,
)
from gnusnode.node.config import load_config
from gnusnode.swarm.protocol.identity import Identity
from gnusnode.swarm.protocol.network import Unreachable
from gnusnode.swarm.protocol.wire import Envelope, sign
from tests.support.hosts import hosts_in, neighbours, peer_id, until
from tests.support.manifests import AUTHORITY, OPERATOR

ACME = {"acme": Tenant("acme", "keyed", b"a" * 32)}
LINES = [
    {
        "request": {"messages": [{"role": "user", "content": letter * (PAGE_BYTES // 3)}]},
        "answer": "ok",
    }
    for letter in "aü"
] + [{"request": {"messages": [{"role": "user", "content": "\u2028"}]}, "answer": "ok"}]


async def test_examples_pass_a_hub_without_the_key_and_only_the_operator_reads_them(tmp_path):
    async def read(tenant):
        return BytesIO(b"".join(json.dumps(line).encode() + b"\n" for line in LINES))

    async with hosts_in(tmp_path) as hosts:

        async def start(name, *through, **options):
            swarm = hosts.build(name, *through, **options)
            exchange = ExampleExchange(swarm.network, AUTHORITY, read)
            return await hosts.run(swarm), exchange

        hub, _ = await start("hub")
        portless = {"tenants": ACME, "settings": {"listen": ()}}
        till, _ = await start("till", hub, **portless)
        laptop, exchange = await start("laptop", hub, **portless)
        await until(lambda: len(neighbours(hub)) == 2 and neighbours(till) and neighbours(laptop))

        def order(by, device=till):
            wanted = Order(peer_id(device), till.network.keys.tag("acme"), secrets.token_bytes(16))
            return sign(by, AUTHORITY.domain(EXAMPLES.name), wanted)

        used, route = order(OPERATOR), (peer_id(hub), peer_id(till))
        boxes = []

        def keep(device, box):
            boxes.append(box)

        assert await exchange.gather("acme", [used], lambda _: route, keep) == [peer_id(till)]
        assert len(boxes) == 3
        assert list(map(json.loads, open_boxes(OPERATOR, boxes))) == LINES
        assert not any(open_boxes(laptop.network.identity, boxes))

        for useless in (peer_id(hub),) * (MAX_HOPS + 1), (Identity().peer_id, peer_id(hub)), ():
            orders = [order(OPERATOR, hub), order(OPERATOR, till)]
            dialled = await exchange.gather("acme", orders, lambda _, route=useless: route, keep)
            assert dialled == [peer_id(hub)]  # the till has no port

        for refused in used, order(Identity()):
            with pytest.raises(Unreachable):
                async with hub.network.open(peer_id(till), EXAMPLES) as stream:
                    await stream.send(RoutedOrder(refused))
                    await stream.receive(Envelope)


def test_a_devices_pages_hold_the_largest_store_that_it_may_keep(tmp_path):
    with pytest.raises(SettingError):
        load_config(Home(tmp_path), [f"tenants.a.feedback_mb={MAX_PAGES * PAGE_BYTES // MB}"])
