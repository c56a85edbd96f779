"""The table of gnusnode against the fastest peer."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Column, Table

from benchmarks.peers.families import LONG
from gnusnode.cli.bench.results import Ratio, Run, Series, quotients, tabulate

NOTES = f"""\
Whole requests' ms for each token, and in brackets an answer's tokens (for `{LONG}`, the prompt's).
Medians of the runs. ~ marks a ratio of under three runs, or of runs that overlap."""


@dataclass(frozen=True)
class Contest:
    """One family's results. Each list of figures has one for each run."""

    family: str
    series: dict[str, Series]
    peers: list[str]

    def tokens(self, arm: str) -> list[float]:
        if self.family == LONG:
            return self.series[arm].mean(lambda sample: sample.usage["prompt_tokens"])
        return self.series[arm].tokens

    def ms_a_token(self, arm: str) -> list[float]:
        return quotients(self.series[arm].wall_ms, self.tokens(arm))

    def tokens_a_pass(self, arm: str) -> list[float]:
        return quotients(self.series[arm].tokens, self.series[arm].counted("passes"))

    @property
    def fastest_peer(self) -> str:
        return min(self.peers, key=lambda peer: median(self.ms_a_token(peer)))

    def speed_up(self, arm: str) -> Ratio | None:
        return Ratio.of(self.ms_a_token(self.fastest_peer), self.ms_a_token(arm))


def contests(runs: Sequence[Run]) -> list[Contest]:
    peers = {run.arm for run in runs if run.rival}
    return [
        Contest(family, series, [arm for arm in series if arm in peers])
        for family, series in tabulate(runs).items()
    ]


def print_report(runs: Sequence[Run]) -> None:
    arms = list(dict.fromkeys(run.arm for run in runs))
    ours = list(dict.fromkeys(run.arm for run in runs if not run.rival))
    headings = [*arms, "Fastest peer"]
    for arm in ours:
        headings += [f"{arm} over it", f"{arm}, tokens a pass"]
    columns = [Column(heading, justify="right") for heading in headings]
    table = Table("Family", *columns, box=box.SIMPLE_HEAD)
    for contest in contests(runs):
        cells = [_time(contest, arm) for arm in arms]
        cells.append(contest.fastest_peer if contest.peers else "")
        for arm in ours:
            cells += _gains(contest, arm)
        table.add_row(contest.family, *cells)
    peaks = [max(run.peak_mb or 0 for run in runs if run.arm == arm) for arm in arms]
    table.add_row("Peak MB", *(f"{peak:.0f}" for peak in peaks))
    console = Console(markup=False, highlight=False, width=180)
    console.print(table, NOTES)
    refusals = {(run.arm, s.id, s.refusal) for run in runs for s in run.samples if s.refusal}
    for arm, request, cause in sorted(refusals):
        console.print(f"{request} counts for nobody, since {arm} refused it: {cause}")


def _time(contest: Contest, arm: str) -> str:
    if arm not in contest.series:
        return ""
    return f"{median(contest.ms_a_token(arm)):.2f} ({median(contest.tokens(arm)):.0f})"


def _gains(contest: Contest, arm: str) -> list[str]:
    if arm not in contest.series:
        return ["", ""]
    speed_up = contest.speed_up(arm) if contest.peers else None
    a_pass = "" if contest.family == LONG else f"{median(contest.tokens_a_pass(arm)):.2f}"
    return [str(speed_up or ""), a_pass]
