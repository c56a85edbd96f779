"""Real networks, in namespaces: `partition`, `hub` and `mdns`, or all three. Linux only."""

import sys
import tempfile
import time

from tests.support.fleet import Worker, enter_namespace, everyone_knows, seconds_until, verdict

CUT_S = 45  # long enough for TCP to give up on one side and not on the other


def partition(left, right):
    """Two halves learn different things while they are cut off from each other."""
    address = left.start(1)
    left.start(4, bootstrap=address)
    right.start(5, bootstrap=address)
    seconds_until(lambda: min(left("neighbours") + right("neighbours")) >= 8)
    right.plug(False)
    left("teach", 1)
    right("teach", 2)
    time.sleep(CUT_S)
    apart = [side("knowing", number) for side in (left, right) for number in (1, 2)]
    assert apart == [5, 0, 0, 5], apart
    right.plug(True)
    healed_s = seconds_until(everyone_knows([left, right], 10, 1, 2))
    return verdict(f"10 nodes converge after a cut of {CUT_S} s", healed_s, 30, "s")


def hub(centre, leaves):
    """Twenty nodes with no port, and one relay."""
    address = centre.start(1, relay=True)
    began = time.monotonic()
    leaves.start(20, bootstrap=address, listen=[])
    leaves("teach", 1)
    spread_s = seconds_until(everyone_knows([centre, leaves], 21, 1))
    spread_s = max(spread_s, time.monotonic() - began)
    assert seconds_until(lambda: min(leaves("neighbours")) > 1) < 120, "no relayed connections"
    return verdict("20 dial-only nodes and a hub converge, from their start", spread_s, 30, "s")


def mdns(left, right):
    """No bootstrap address at all."""
    for side in left, right:
        side.start(2, mdns=True, listen=["/ip4/0.0.0.0/tcp/0"])
    left("teach", 1)
    found_s = seconds_until(everyone_knows([left, right], 4, 1))
    return verdict("4 nodes find each other by mDNS and converge", found_s, 30, "s")


def main():
    drills = {drill.__name__: drill for drill in (partition, hub, mdns)}
    chosen = [drills[name] for name in sys.argv[1:] or drills]
    enter_namespace()
    met = []
    for index, drill in enumerate(chosen, start=1):
        with (
            tempfile.TemporaryDirectory() as folder,
            Worker(f"{folder}/one", 2 * index) as one,
            Worker(f"{folder}/other", 2 * index + 1) as other,
        ):
            met.append(drill(one, other))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
