"""Real daemons, while the operator's keys are added to and replaced."""

import json

import pytest

from gnusnode.base.errors import GnusError
from tests.support.daemons import eventually
from tests.support.operators import Fleet, all_reach, run, setting


def test_a_spare_key_replaces_a_stolen_one_also_on_devices_that_were_off_or_join_later(tmp_path):
    with Fleet(tmp_path) as fleet:
        first, spare, new = fleet.operator_key, tmp_path / "spare.key", tmp_path / "new.key"
        hub = fleet.start("hub")
        laptop, off = (fleet.start(name, hub, listen=None) for name in ("laptop", "off"))

        def swarm(*arguments, key):
            return run("swarm", *arguments, "--operator-key", key, "--home", laptop.home).stdout

        fleet.order(laptop, "set", "engine.slots=3")
        all_reach(hub, 1, 3)
        off.stop()
        swarm("add-operator-key", spare, key=first)
        with pytest.raises(GnusError, match="File exists"):
            swarm("add-operator-key", spare, key=first)
        swarm("replace-operator-key", new, key=spare)

        off.start()
        late = fleet.start("late", hub, listen=None)
        all_reach(hub, 1, 4)
        assert setting(late, "engine.slots")["value"] == 3
        for device, fleet.operator_key in (off, first), (late, first), (hub, spare):
            with pytest.raises(GnusError, match="has been replaced"):
                fleet.order(device, "set", "engine.slots=9")

        fleet.operator_key = new
        swarm("revoke", "late", key=new)
        fleet.order(laptop, "set", "engine.slots=4")
        all_reach(hub, 2, 3)
        eventually(lambda: "revoked this node" in str(late.status()["swarm"]))

        hub.stop()
        before = json.loads(run("swarm", "invite", "--json", "--home", laptop.home).stdout)["key"]
        eventually(lambda: not any(each["connected"] for each in laptop.status()["peers"]))
        with pytest.raises(GnusError, match="not connected to its fleet"):
            swarm("revoke", "off", key=new)
        assert before in run("swarm", "invite", "--home", laptop.home).stdout
