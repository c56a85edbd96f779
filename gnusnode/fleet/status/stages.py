"""Which devices run each staged change, and whether they do worse than the rest. No I/O.

Devices differ in their work even when nothing is wrong, so a busy one must not count as thousands
of independent trials. Each is weighted as in Williams' model of extra-binomial variation, and the
two groups' shares are then compared by a likelihood-ratio test.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from gnusnode.base.constants import Json
from gnusnode.fleet.manifest.document import Entry, Manifest

CLEAR = 12.0  # the test's statistic. Chance exceeds it once in 4,000 tests
MIN_GAP = 0.05  # between the two shares
MIN_CASES = 3  # in the stage
MIN_CORRELATION = 0.02  # within a device. A few devices cannot show how much they differ

Trials = Sequence[tuple[int, int]]  # for each device: the bad cases, and all


def compare_stages(manifest: Manifest | None, devices: Sequence[Json]) -> list[Json]:
    """A row for each staged change. Its devices get it in `staged`, and its fault if it has one."""
    if manifest is None:
        return []
    current = [each for each in devices if each["manifest"] == manifest.number]
    current = [each for each in current if not each["revoked"]]
    staged = [entry for entry in manifest.entries if entry.stage]
    return [_compare(entry, manifest, current) for entry in staged]


def _compare(entry: Entry, manifest: Manifest, devices: Sequence[Json]) -> Json:
    stage, unstaged, elsewhere = list[Json](), list[Json](), list[Json]()
    for device in devices:
        asked = _staged_for(device, entry.key, manifest)
        if asked is None or not _runs(device, asked):
            unstaged.append(device)
        else:
            (stage if asked is entry else elsewhere).append(device)
    rest = [each for each in unstaged if _has_answered(each)] or elsewhere
    taught = _taught(stage, entry)
    ours, theirs = _tallies(stage, taught), _tallies(rest, taught)
    outcomes = ["unsure", "cut_off", "failed", "answered"]
    if taught and not theirs:  # It is new, and the rest answer with no confidence.
        theirs, outcomes = _tallies(rest, None), ["cut_off", "failed"]
    change = f"{_name(entry)} ({entry.stage})"
    worse = ", ".join(_worse(ours, theirs, outcomes))
    for device in stage:
        device["staged"].append(change)
        if worse:
            device["faults"].append(f"Its stage does worse than the rest: {change}, {worse}.")
    return {
        "change": change,
        "devices": len(stage),
        "answers": _sum(ours),
        "rest_devices": sum(tally["requests"] > 0 for tally in theirs),
        "rest": _sum(theirs),
        "worse": bool(worse),
    }


def _staged_for(device: Json, key: str, manifest: Manifest) -> Entry | None:
    for entry in reversed(manifest.entries):
        if entry.key != key:
            continue
        if entry.stage is None:
            return None
        if entry.stage.includes(device["peer_id"], device["labels"]):
            return entry
    return None


def _runs(device: Json, entry: Entry) -> bool:
    if entry.specialist:
        return _taught([device], entry) is not None
    return entry.key not in device["rollout"]["overridden"]


def _name(entry: Entry) -> str:
    if entry.specialist:
        return f"{entry.specialist.name} v{entry.specialist.version}"
    if entry.model:
        return entry.model.name
    return f"no {entry.key.split()[-1]}" if entry.text is None else f"{entry.key}={entry.text}"


def _has_answered(device: Json) -> bool:
    return bool(device["online"] and device["answers"] and device["answers"]["requests"])


def _taught(devices: Sequence[Json], entry: Entry) -> Json | None:
    """The entry's specialist, as one of the devices lists it."""
    held = (each for device in devices for each in device["specialists"])
    wanted = entry.specialist and entry.specialist.file.hash
    return next((each for each in held if each["hash"] == wanted), None)


def _tallies(devices: Sequence[Json], taught: Json | None) -> list[Json]:
    """Those of that specialist, in any version, or else the devices' own."""
    owners = [each for each in devices if each["online"]]
    if taught:
        held = (each for device in owners for each in device["specialists"])
        owners = [each for each in held if all(each[k] == taught[k] for k in ("tenant", "name"))]
    return [each["answers"] for each in owners if each.get("answers")]


def _sum(tallies: Sequence[Json]) -> Json | None:
    total = Counter[str]()
    for tally in tallies:
        total.update(tally)
    return dict(total) or None


def _worse(ours: Sequence[Json], theirs: Sequence[Json], outcomes: Sequence[str]) -> Iterator[str]:
    for outcome in outcomes:
        stage, rest = ([_trial(each, outcome) for each in group] for group in (ours, theirs))
        if is_clearly_worse(stage, rest):
            word = "passed over" if outcome == "answered" else outcome.replace("_", " ")
            yield f"{_share(stage):.0%} {word} against {_share(rest):.0%}"


def _trial(tally: Json, outcome: str) -> tuple[int, int]:
    if outcome == "answered":
        return tally["requests"] - tally["answered"], tally["requests"]
    return tally[outcome], tally["answered"]


def is_clearly_worse(stage: Trials, rest: Trials) -> bool:
    stage, rest = ([(bad, n) for bad, n in group if n] for group in (stage, rest))
    if not rest or sum(bad for bad, _ in stage) < MIN_CASES:
        return False
    correlation = _correlation(stage, rest)
    (bad, n), (rest_bad, rest_n) = _weighted(stage, correlation), _weighted(rest, correlation)
    apart = _log_likelihood(bad, n) + _log_likelihood(rest_bad, rest_n)
    together = _log_likelihood(bad + rest_bad, n + rest_n)
    return bad / n >= rest_bad / rest_n + MIN_GAP and 2 * (apart - together) >= CLEAR


def _share(group: Trials) -> float:
    return sum(bad for bad, _ in group) / sum(n for _, n in group)


def _correlation(*groups: Trials) -> float:
    """From how far Pearson's statistic within the groups exceeds its degrees of freedom."""
    excess = weight = 0.0
    for group in groups:
        share, total = _share(group), sum(n for _, n in group)
        if 0 < share < 1:
            pearson = sum((bad - n * share) ** 2 / (n * share * (1 - share)) for bad, n in group)
            excess += pearson - (len(group) - 1)
            weight += sum((n - 1) * (1 - n / total) for _, n in group)
    return min(max(excess / weight if weight else 0, MIN_CORRELATION), 1)


def _weighted(group: Trials, correlation: float) -> tuple[float, float]:
    shrunk = [(bad, n, 1 + (n - 1) * correlation) for bad, n in group]
    return sum(bad / by for bad, _, by in shrunk), sum(n / by for _, n, by in shrunk)


def _log_likelihood(bad: float, n: float) -> float:
    return sum(part * math.log(part / n) for part in (bad, n - bad) if part > 0)
