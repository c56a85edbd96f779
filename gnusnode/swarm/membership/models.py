"""Which models the members run. Only nodes with the same one share a graph. No I/O."""

from collections import Counter
from collections.abc import Iterable, Sequence

from gnusnode.swarm.protocol.network import Member
from gnusnode.swarm.protocol.profile import Profile

_NAMED = 3


def usual_model(members: Iterable[Member], own: str = "") -> str | None:
    """The name of the model that most nodes run. It is their word, so check it before use."""
    names = [own, *sorted(each.profile.model for each in members)]  # the first wins a tie
    counts = Counter(filter(None, names))
    return max(counts, key=counts.__getitem__, default=None)


def other_models(own: Profile, members: Sequence[Member]) -> str | None:
    """A sentence that names the members' other models, if they run any."""
    theirs = [each.profile for each in members if each.profile.fingerprint]
    others = Counter(
        f"another file named {each.model}" if each.model == own.model else each.model
        for each in theirs
        if each.fingerprint != own.fingerprint
    )
    if not (own.fingerprint and others):
        return None
    names = ", ".join(name for name, _ in others.most_common(_NAMED))
    return (
        f"This node runs {own.model}, and {others.total()} of its {len(theirs)} neighbours with "
        f"a model {'runs' if others.total() == 1 else 'run'} another model: {names}. "
        "Nodes share a graph only if their model is the same."
    )


def is_outnumbered(own: Profile, members: Iterable[Member]) -> bool:
    """Whether another model is run by as many nodes as this node's, or by more."""
    counts = Counter(each.profile.fingerprint for each in members if each.profile.fingerprint)
    alike = 1 + counts.pop(own.fingerprint, 0)
    return bool(own.fingerprint) and max(counts.values(), default=0) >= alike
