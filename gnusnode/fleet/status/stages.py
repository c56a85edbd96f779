"""Which devices run each staged change, and which do worse than the rest or than before. No I/O.

Devices differ in their work even when nothing is wrong, so a busy one must not count as thousands
of independent trials. Each is weighted as in Williams' model of extra-binomial variation, and the
two groups' shares are then compared by a likelihood-ratio test.
"""

import math
from collections import Counter
from collections.abc import Sequence

from gnusnode.base.constants import Json
from gnusnode.fleet.manifest.document import Entry, Manifest
from gnusnode.inference.api.activity import MIN_GAP, MOST

CLEAR = 12.0  # the test's statistic. Chance exceeds it once in 4,000 tests
MIN_CASES = 3  # in the stage
MIN_CORRELATION = 0.02  # within a device. A few devices cannot show how much they differ
BROKEN = ("cut_off", "failed")

Trials = Sequence[tuple[int, int]]  # for each device: the bad cases, and all


def compare_stages(manifest: Manifest | None, devices: Sequence[Json]) -> list[Json]:
    """A row for each staged change. A device gets its own in `staged`, and a fault if it is harmed.

    Its answers cannot tell which of its stages is to blame, so all are named, the latest first.
    """
    rows, behind = list[Json](), dict[str, str]()
    if manifest:
        current = [each for each in devices if each["manifest"] == manifest.number]
        current = [each for each in current if not each["revoked"]]
        staged = sorted((each for each in manifest.entries if each.stage), key=lambda e: e.stamp)
        rows = [_compare(entry, manifest, current, behind) for entry in staged]
    for device in devices:
        changes = " and ".join(reversed(device["staged"]))
        if shares := behind.get(device["peer_id"]):
            device["faults"].append(f"Its stage does worse than the rest: {changes}, {shares}.")
        elif shares := _worse_than_before(device):
            cause = f"{changes}, {shares}" if changes else shares
            device["faults"].append(f"It does worse since a change: {cause}.")
    return rows


def _worse_than_before(device: Json) -> str:
    """Unsure answers are left out, since a new specialist may only be the first to say so."""
    now, before = device["answers"], device["answers_before"]
    if not (_has_answered(device) and (before or device["staged"])):
        return ""
    earlier = [before] if before else []
    if worse := [each for each in BROKEN if is_clearly_worse(*_trials(each, [now], earlier))]:
        return _higher([now], earlier, worse)
    bad, usual = (sum(each[name] for name in BROKEN) if each else 0 for each in (now, before))
    usual_share = usual / before["answered"] if usual else 0
    if bad >= MIN_CASES and bad / now["answered"] > usual_share + MOST:
        return f"{bad / now['answered']:.0%} cut off or failed"
    return ""


def _compare(
    entry: Entry, manifest: Manifest, devices: Sequence[Json], behind: dict[str, str]
) -> Json:
    """If the stage is worse, `behind` gets the shares of each device whose answers show it."""
    stage, unstaged, elsewhere = list[Json](), list[Json](), list[Json]()
    for device in devices:
        asked = _staged_for(device, entry.key, manifest)
        if asked is None or not _runs(device, asked):
            unstaged.append(device)
        else:
            (stage if asked is entry else elsewhere).append(device)
    only_elsewhere = any(map(_has_answered, elsewhere)) and not any(map(_has_answered, unstaged))
    rest = elsewhere if only_elsewhere else unstaged
    taught = _taught(stage, entry)
    ours, theirs = _tallies(stage, taught), _tallies(rest, taught)
    outcomes = ["unsure", *BROKEN, "answered"]
    if taught and not any(each["requests"] for each in theirs):
        # It is new, and the rest answer with no confidence.
        theirs, outcomes = _tallies(rest, None), list(BROKEN)
    change = f"{_name(entry)} ({entry.stage})"
    worse = [each for each in outcomes if is_clearly_worse(*_trials(each, ours, theirs))]
    for device in stage:
        device["staged"].append(change)
        if shares := _higher(_tallies([device], taught), theirs, worse):
            behind[device["peer_id"]] = shares
    return {
        "change": change,
        "devices": len(stage),
        "answers": _sum(ours),
        "rest_devices": len(rest),
        "rest": _sum(theirs),
        "worse": bool(worse) or any(map(_worse_than_before, stage)),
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


def _higher(ours: Sequence[Json], theirs: Sequence[Json], outcomes: Sequence[str]) -> str:
    """In words, the shares of these outcomes that are higher than theirs."""
    found = []
    for outcome in outcomes:
        own, rest = _trials(outcome, ours, theirs)
        if any(bad for bad, _ in own) and _share(own) >= _share(rest) + MIN_GAP:
            word = "passed over" if outcome == "answered" else outcome.replace("_", " ")
            found.append(f"{_share(own):.0%} {word} against {_share(rest):.0%}")
    return ", ".join(found)


def _trials(outcome: str, *groups: Sequence[Json]) -> list[Trials]:
    return [[_trial(tally, outcome) for tally in group] for group in groups]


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
