"""Both ends of `/gnus/examples/1`, by which the operator gathers what devices have kept.

A device answers only an order that the operator signed. Its answer is encrypted for the operator's
key, sealed with the tenant's, and signed. So it may pass through members that can read none of it,
and a member that holds the tenant's key learns nothing of another device's examples.
"""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from io import BytesIO
from itertools import count
from typing import Annotated

import trio
from msgspec import Meta

from gnusnode.base.errors import StorageError
from gnusnode.base.limits import LruDict
from gnusnode.fleet.manifest.document import Authority
from gnusnode.inference.api.backend import Readable
from gnusnode.swarm.peer_network import PeerNetwork
from gnusnode.swarm.protocol.identity import Identity, encrypt_for
from gnusnode.swarm.protocol.network import Stream, StreamProtocol, Unreachable
from gnusnode.swarm.protocol.wire import BadPeer, Count, Envelope, Name, Tag, decode, sign, verify

PAGE_BYTES = 1 << 18
MAX_PAGES = 1024  # from one device: more than the largest `feedback_mb`
MAX_HOPS = 6
MAX_ORDER_BYTES = 256
EXAMPLES = StreamProtocol(
    "examples/1", PAGE_BYTES + 20_000, timeout_s=60, max_streams=16, per_minute=1200
)


@dataclass(frozen=True)
class Order:
    """The operator's signed request for one device's examples. It is answered once."""

    device: Name
    tenant: Tag
    nonce: Annotated[bytes, Meta(min_length=16, max_length=16)]


@dataclass(frozen=True)
class RoutedOrder:
    order: Envelope
    onward: Annotated[tuple[Name, ...], Meta(max_length=MAX_HOPS)] = ()  # ends with the device


@dataclass(frozen=True)
class Page:
    """A part of a device's answer. Its envelope's sequence number counts the pages from 0."""

    data: bytes  # empty if the device lacks the tenant's key, or keeps nothing
    more: bool = False
    left_out: Count = 0  # bytes that a device of release 0.2.0 did not send


class ExampleExchange:
    """Answers the operator's orders, passes them on, and sends them."""

    def __init__(
        self,
        network: PeerNetwork,
        authority: Authority,
        read: Callable[[str], Awaitable[Readable]],
    ) -> None:
        self._network, self._authority, self._read = network, authority, read
        self._answered: LruDict[bytes, None] = LruDict()
        network.serve(EXAMPLES, self._serve)

    async def gather(
        self,
        tenant: str,
        orders: Sequence[Envelope],
        route_to: Callable[[str], tuple[str, ...]],
        keep: Callable[[str, bytes], None],
    ) -> list[str]:
        """The devices whose answer came whole.

        `keep` gets each device's boxes as they come; only the operator's key opens them. A device
        whose route fails or is too long is dialled.
        """
        answered: list[str] = []

        async def ask(envelope: Envelope, device: str) -> None:
            for route in dict.fromkeys([route_to(device), (device,)]):
                if len(route) <= MAX_HOPS and device not in answered:
                    with suppress(Unreachable, BadPeer):
                        await self._fetch(tenant, RoutedOrder(envelope, route), keep)
                        answered.append(device)

        async with trio.open_nursery() as nursery:
            for envelope in orders:
                nursery.start_soon(ask, envelope, self._open(envelope).device)
        return answered

    async def _fetch(
        self, tenant: str, routed: RoutedOrder, keep: Callable[[str, bytes], None]
    ) -> None:
        order, last = self._open(routed.order), Page(b"", more=True)

        async def take(each: Envelope) -> None:
            nonlocal last
            last = decode(each.body, Page, EXAMPLES.max_bytes)
            if last.data:
                keep(order.device, self._network.keys.unseal(tenant, last.data, order.nonce))

        await self._carry_out(routed, take)
        if last.more or last.left_out:
            raise Unreachable("its answer broke off")

    async def _serve(self, stream: Stream) -> None:
        routed = await stream.receive(RoutedOrder)
        self._open(routed.order)
        if not self._network.near_cap:
            with suppress(BadPeer):  # the next member's fault, which `open` has penalized
                await self._carry_out(routed, stream.send)

    async def _carry_out(
        self, routed: RoutedOrder, deliver: Callable[[Envelope], Awaitable[None]]
    ) -> None:
        """Every member on the way checks the pages, so a bad one is its sender's fault."""
        order = self._open(routed.order)
        if not routed.onward:
            await self._answer(order, routed.order.key, deliver)
            return
        async with self._network.open(routed.onward[0], EXAMPLES) as stream:
            await stream.send(replace(routed, onward=routed.onward[1:]))
            for number in range(MAX_PAGES):
                page = await stream.receive(Envelope)
                if (page.signer, page.sequence) != (order.device, number):
                    raise BadPeer("a page of examples that is another's, or out of order")
                more = verify(page, self._domain(order), Page, EXAMPLES.max_bytes).more
                await deliver(page)
                if not more:
                    return

    async def _answer(
        self, order: Order, operator: bytes, deliver: Callable[[Envelope], Awaitable[None]]
    ) -> None:
        network = self._network
        if order.device != network.identity.peer_id or order.nonce in self._answered:
            return
        self._answered[order.nonce] = None
        tenant = network.keys.tenant_tagged(order.tenant) or ""
        try:
            lines = await self._read(tenant) if tenant else BytesIO()
        except StorageError as error:
            raise Unreachable(str(error)) from None
        with closing(lines):
            for number in count():
                text = await trio.to_thread.run_sync(lines.read, PAGE_BYTES)
                data = text and network.keys.seal(tenant, encrypt_for(operator, text), order.nonce)
                page = Page(data, more=len(text) == PAGE_BYTES)
                await deliver(sign(network.identity, self._domain(order), page, number))
                if not page.more:
                    return

    def _open(self, envelope: Envelope) -> Order:
        self._authority.check_signer(envelope)
        return verify(envelope, self._authority.domain(EXAMPLES.name), Order, MAX_ORDER_BYTES)

    def _domain(self, order: Order) -> str:
        return f"{self._authority.domain(EXAMPLES.name)} {order.nonce.hex()}"


def open_boxes(operator: Identity, boxes: Iterable[bytes]) -> Iterator[bytes]:
    """The lines of a device's answer."""
    rest = b""
    for box in boxes:
        *lines, rest = (rest + (operator.decrypt(box) or b"\n")).split(b"\n")
        yield from lines
    if rest:
        yield rest
