from gnusnode.swarm.membership.models import is_outnumbered, other_models, usual_model
from gnusnode.swarm.protocol.network import Member
from gnusnode.swarm.protocol.profile import Profile

OLD, NEW = Profile(model="old", fingerprint="1"), Profile(model="new", fingerprint="2")
HUB = Profile()


def members(*profiles):
    return [Member("id", each, True, frozenset(), None, 1) for each in profiles]


def test_the_fleets_model_is_the_one_that_most_nodes_run():
    assert usual_model(members(HUB, HUB, NEW, OLD, OLD)) == "old"
    assert usual_model(members(NEW), own="old") == "old"
    assert usual_model(members(HUB)) is None


def test_every_node_names_the_other_model_and_only_the_minority_is_at_fault():
    assert "1 of its 2 neighbours" in other_models(OLD, members(HUB, OLD, NEW))
    assert not is_outnumbered(OLD, members(HUB, OLD, NEW))
    assert is_outnumbered(NEW, members(HUB, OLD, OLD))
    assert other_models(OLD, members(HUB, OLD)) is other_models(HUB, members(OLD)) is None


def test_the_same_name_is_not_the_same_model():
    requantised = Profile(model="old", fingerprint="3")
    assert "another file named old" in other_models(OLD, members(requantised))
