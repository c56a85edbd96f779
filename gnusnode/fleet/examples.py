"""Both ends of `/gnus/examples/1`, by which the operator gathers what devices have kept.

A device answers only an order that the operator signed. Its answer is encrypted for the operator's
key, sealed with the tenant's, and signed. So it may pass through members that can read none of it,
and a member that holds the tenant's key learns nothing of another device's examples.
"""

import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated

import trio
from msgspec import Meta

from gnusnode.base.constants import MB, Json
from gnusnode.base.errors import StorageError
from gnusnode.base.limits import LruDict
from gnusnode.fleet.manifest.document import Authority
from gnusnode.swarm.peer_network import PeerNetwork
from gnusnode.swarm.protocol.identity import Identity, encrypt_for
from gnusnode.swarm.protocol.network import Stream, StreamProtocol, Unreachable
from gnusnode.swarm.protocol.wire import BadPeer, Count, Envelope, Name, Tag, decode, sign, verify
from gnusnode.teaching.examples.example import compact
from gnusnode.teaching.feedback import latest

PAGE_BYTES = 1 << 18
MAX_PAGES = 128  # from one device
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
    left_out: Count = 0  # bytes beyond `MAX_PAGES`


@dataclass(frozen=True)
class Gathered:
    """One device's answer, which only the operator's key opens."""

    boxes: list[bytes]
    left_out_mb: float


class ExampleExchange:
    """Answers the operator's orders, passes them on, and sends them."""

    def __init__(
        self,
        network: PeerNetwork,
        authority: Authority,
        read: Callable[[str], Awaitable[list[Json]]],
    ) -> None:
        self._network, self._authority, self._read = network, authority, read
        self._answered: LruDict[bytes, None] = LruDict()
        network.serve(EXAMPLES, self._serve)

    async def gather(
        self, tenant: str, orders: Sequence[Envelope], route_to: Callable[[str], tuple[str, ...]]
    ) -> dict[str, Gathered]:
        """The answers that came, by device. One whose route fails or is too long is dialled."""
        answers: dict[str, Gathered] = {}

        async def ask(envelope: Envelope, device: str) -> None:
            for route in dict.fromkeys([route_to(device), (device,)]):
                if len(route) <= MAX_HOPS and device not in answers:
                    with suppress(Unreachable, BadPeer):
                        answers[device] = await self._fetch(tenant, RoutedOrder(envelope, route))

        async with trio.open_nursery() as nursery:
            for envelope in orders:
                nursery.start_soon(ask, envelope, self._open(envelope).device)
        return answers

    async def _fetch(self, tenant: str, routed: RoutedOrder) -> Gathered:
        nonce, pages = self._open(routed.order).nonce, list[Page]()

        async def take(each: Envelope) -> None:
            pages.append(decode(each.body, Page, EXAMPLES.max_bytes))

        await self._carry_out(routed, take)
        if not pages or pages[-1].more:
            raise Unreachable("its answer broke off")
        boxes = [self._network.keys.unseal(tenant, each.data, nonce) for each in pages if each.data]
        return Gathered(boxes, pages[-1].left_out / MB)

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
            for page in await self._answer(order, routed.order.key):
                await deliver(page)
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

    async def _answer(self, order: Order, operator: bytes) -> list[Envelope]:
        network = self._network
        if order.device != network.identity.peer_id or order.nonce in self._answered:
            return []
        self._answered[order.nonce] = None
        tenant = network.keys.tenant_tagged(order.tenant)
        try:
            lines = await self._read(tenant) if tenant else []
        except StorageError as error:
            raise Unreachable(str(error)) from None
        text = b"".join(compact(line).encode() + b"\n" for line in lines)
        parts = range(0, min(len(text), MAX_PAGES * PAGE_BYTES), PAGE_BYTES)
        boxes = (encrypt_for(operator, text[at : at + PAGE_BYTES]) for at in parts)
        pages = [
            Page(network.keys.seal(tenant or "", box, order.nonce), more=True) for box in boxes
        ]
        last = pages.pop().data if pages else b""
        left_out = max(0, len(text) - MAX_PAGES * PAGE_BYTES)
        pages.append(Page(last, False, left_out))
        domain = self._domain(order)
        return [sign(network.identity, domain, page, at) for at, page in enumerate(pages)]

    def _open(self, envelope: Envelope) -> Order:
        self._authority.check_signer(envelope)
        return verify(envelope, self._authority.domain(EXAMPLES.name), Order, MAX_ORDER_BYTES)

    def _domain(self, order: Order) -> str:
        return f"{self._authority.domain(EXAMPLES.name)} {order.nonce.hex()}"


def open_boxes(operator: Identity, boxes: Sequence[bytes]) -> list[Json]:
    """The examples in a device's answer. Whatever else it sent is left out."""
    lines = []
    for text in b"".join(operator.decrypt(box) or b"\n" for box in boxes).splitlines():
        try:
            line = json.loads(text)
            compact(line).encode()
        except (ValueError, RecursionError):
            continue
        if isinstance(line, dict):
            lines.append(line)
    return latest(lines)
