from dataclasses import replace

import pytest

from gnusnode.swarm.membership.roster import KnownMember
from gnusnode.swarm.p2p import discovery
from gnusnode.swarm.protocol.address import Address
from gnusnode.swarm.protocol.network import Unreachable
from tests.support.hosts import neighbours, peer_id, swarm_of
from tests.support.peer_messages import ALICE


async def test_one_members_odd_host_name_does_not_spoil_a_lookup(tmp_path):
    async with swarm_of(tmp_path, 2) as (hub, asker):
        usable = replace(Address.parse(hub.addresses[0]), peer=None)
        odd = replace(usable, kind="dns4", host="my_hub.localhost")
        hub.roster.members[ALICE.peer_id] = KnownMember(addresses=(odd, usable))
        hub.transport.dialer._choose = lambda now: ([], 60)  # the name is never looked up
        found = await discovery.find_nodes(asker.transport.host.neighbours[peer_id(hub)], b"key")
        assert found[ALICE.peer_id] == (usable,)


async def test_a_relay_does_not_dial_itself_to_reach_a_member_that_left_it(tmp_path):
    async with swarm_of(tmp_path, 1) as (hub,):
        circuit = replace(Address.parse(hub.addresses[0]), relay=peer_id(hub), peer=None)
        hub.roster.members[ALICE.peer_id] = KnownMember(addresses=(circuit,))
        with pytest.raises(Unreachable):
            await hub.transport.dialer.reach(ALICE.peer_id)
        assert not neighbours(hub) and hub.meter.sent == 0
