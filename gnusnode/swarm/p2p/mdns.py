"""Finding members on the local network, with the records of libp2p's mDNS specification.

The library's own discovery blocks trio's thread, and writes to the peer store from another.
"""

import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress

import structlog
import trio
from zeroconf import Error, ServiceBrowser, ServiceInfo, ServiceStateChange, Zeroconf

from gnusnode.swarm.protocol.address import Address, from_peer

log = structlog.get_logger()

SERVICE = "_p2p._udp.local."
RETRY_S = 30


async def discover(
    swarm: str, addresses: Sequence[Address], found: Callable[[Address], None]
) -> None:
    """Advertise on the interfaces of these addresses, and report the same swarm's nodes."""
    token = trio.lowlevel.current_trio_token()

    def changed(
        zeroconf: Zeroconf, service_type: str, name: str, state_change: ServiceStateChange
    ) -> None:
        with suppress(Error, trio.RunFinishedError):
            info = None
            if state_change is not ServiceStateChange.Removed:
                info = zeroconf.get_service_info(service_type, name)
            texts = info.decoded_properties if info else {}
            if texts.get("gnus") == swarm:
                listed = [text or "" for key, text in texts.items() if key.startswith("dnsaddr")]
                for address in from_peer(listed):
                    token.run_sync_soon(found, address)

    while True:
        try:
            zeroconf = await trio.to_thread.run_sync(_advertise, swarm, addresses)
            break
        except (Error, OSError, RuntimeError) as error:
            log.warning("mDNS cannot start", cause=str(error))
            await trio.sleep(RETRY_S)
    try:
        ServiceBrowser(zeroconf, SERVICE, handlers=[changed])
        await trio.sleep_forever()
    finally:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(zeroconf.close)


def _advertise(swarm: str, addresses: Sequence[Address]) -> Zeroconf:
    hosts = [each.host for each in addresses]
    name = secrets.token_hex(16)
    texts = {f"dnsaddr{index or ''}": str(each) for index, each in enumerate(addresses)}
    info = ServiceInfo(
        SERVICE,
        f"{name}.{SERVICE}",
        port=addresses[0].port,
        properties=texts | {"gnus": swarm},
        server=f"{name}.local.",
        parsed_addresses=hosts,
    )
    zeroconf = Zeroconf(interfaces=hosts)
    try:
        zeroconf.register_service(info, cooperating_responders=True)
    except BaseException:
        zeroconf.close()
        raise
    return zeroconf
