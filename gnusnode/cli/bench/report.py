"""The tables that a benchmark prints."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Column, Table

from gnusnode.cli.bench.arms import SPLIT
from gnusnode.cli.bench.results import Ratio, Run, Series, gain, quotients, tabulate, whole_runs

Families = Mapping[str, Mapping[str, Series]]
Rows = Iterator[tuple[object, ...]]

_WIDTH = 120  # where there is no terminal to ask
_REFUSALS_SHOWN = 5


def print_report(runs: Sequence[Run]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _WIDTH
    for table in tables(runs):
        console.print(table)
    console.print(
        "Medians of the runs. ~ marks a ratio of under three runs, or of runs that overlap."
    )
    refusals = {
        f"{r.arm} refused {s.id}: {s.refusal}" for r in runs for s in r.samples if s.refusal
    }
    if refusals:
        console.print(f"Left out of every arm, after {len(refusals)} refusals:")
        console.print(*sorted(refusals)[:_REFUSALS_SHOWN], sep="\n")


def tables(runs: Sequence[Run]) -> list[Table]:
    families = tabulate(runs)
    arms = list(dict.fromkeys(run.arm for run in runs))
    baseline = "plain" if "plain" in arms or not arms else arms[0]
    external = {run.arm for run in runs if run.rival and run.clients == 1}
    steps = [arm for arm in SPLIT if arm in arms] if {"rules", "context"} & set(arms) else []
    every = [
        _table(
            f"Speed, against {baseline}",
            ["Family", "Arm"],
            ["Decode\ntok/s", "", "Request\nms", "", "First\ntoken ms", "Tokens", "Same", "Right"],
            _speed(families, baseline),
        ),
        _table(
            "Speculation. Gain is decode time saved against cold",
            ["Family", "Arm"],
            ["Tokens\na pass", "Priced,\nover plain", "Gain,\npriced", "Gain,\nwall", "Of warm's"],
            _speculation(families),
        ),
        _table(
            "How much each part speeds up whole requests, per token. = where it changed no pass",
            ["Family"],
            [*(_step_name(a, b) for a, b in pairwise(steps)), "These\ntogether"],
            _split(families, steps),
        ),
        _table(
            "Our speed over the rival's",
            ["Family", "Rival", "Arm"],
            ["Whole request", "Per token", "Decode", "First token"],
            _against(families, external),
        ),
        _table(
            "Whole runs. Throughput is in requests a second",
            ["Arm"],
            [
                "Runs",
                "Clients",
                "Seconds",
                "Tokens/s",
                "Throughput\nof `clients`\nover this",
                "Per token",
                "Peak MB",
                "Start s",
            ],
            _totals(whole_runs(runs)),
        ),
    ]
    return [table for table in every if table.row_count]


def _speed(families: Families, baseline: str) -> Rows:
    for family, arms in families.items():
        base = arms.get(baseline)
        for arm, series in arms.items():
            other = base if base is not series else None
            yield (
                family,
                arm,
                _number(series.tokens_per_s),
                other and Ratio.of(series.tokens_per_s, other.tokens_per_s),
                _number(series.wall_ms),
                other and Ratio.of(other.wall_ms, series.wall_ms),
                _number(series.first_token_ms),
                _number(series.tokens),
                base and _fraction(*series.same_as(base)),
                _fraction(*series.right),
            )


def _speculation(families: Families) -> Rows:
    for family, arms in families.items():
        cold, warm = arms.get("cold"), arms.get("warm")
        warm_gain = gain(warm.decode_ms, cold.decode_ms) if cold and warm else None
        for arm, series in arms.items():
            if arm in ("uncached", "stock", "plain", "clients") or not any(series.priced_ms):
                continue
            other = cold if cold is not series else None
            priced = gain(series.priced_ms, other.priced_ms) if other else None
            wall = gain(series.decode_ms, other.decode_ms) if other else None
            share = wall / warm_gain if wall is not None and warm_gain else None
            yield (
                family,
                arm,
                _number(quotients(series.tokens, series.counted("passes")), 2),
                Ratio.of(series.counted("plain_ms"), series.priced_ms),
                _percent(priced),
                _percent(wall),
                _percent(share) if arm == "newcomer" else None,
            )


def _step_name(before: str, after: str) -> str:
    order = list(SPLIT)
    return ", ".join(SPLIT[arm] for arm in order[order.index(before) + 1 : order.index(after) + 1])


def _split(families: Families, steps: Sequence[str]) -> Rows:
    for family, arms in families.items():
        if len(steps) > 1 and all(step in arms for step in steps):
            pairs = [*pairwise(steps), (steps[0], steps[-1])]
            yield family, *(_step(arms, before, after) for before, after in pairs)


def _step(arms: Mapping[str, Series], before: str, after: str) -> Ratio | str | None:
    """Per token, because other kernels give other answers."""
    first, second = arms[before], arms[after]
    work = ("passes", "drafted", "priced_ms")
    if before not in ("uncached", "stock") and all(
        first.counted(key) == second.counted(key) for key in work
    ):
        return "="
    return Ratio.of(first.wall_ms_per_token, second.wall_ms_per_token)


def _against(families: Families, external: set[str]) -> Rows:
    for family, arms in families.items():
        for name, theirs in arms.items():
            for arm in ("cold", "warm"):
                if name in external and (ours := arms.get(arm)):
                    yield (
                        family,
                        name,
                        arm,
                        Ratio.of(theirs.wall_ms, ours.wall_ms),
                        Ratio.of(theirs.wall_ms_per_token, ours.wall_ms_per_token),
                        Ratio.of(ours.tokens_per_s, theirs.tokens_per_s),
                        Ratio.of(theirs.first_token_ms, ours.first_token_ms),
                    )


def _totals(arms: Mapping[str, Sequence[Run]]) -> Rows:
    def throughput(runs: Sequence[Run]) -> list[float]:
        return [sum(not sample.refusal for sample in run.samples) / run.busy_s for run in runs]

    def tokens_per_s(runs: Sequence[Run]) -> list[float]:
        return [sum(sample.tokens for sample in run.samples) / run.busy_s for run in runs]

    together = arms.get("clients", ())
    for arm, runs in arms.items():
        comparable = arm == "warm" or runs[0].rival
        yield (
            arm,
            len(runs),
            runs[0].clients,
            _number([run.busy_s for run in runs], 1),
            _number(tokens_per_s(runs)),
            Ratio.of(throughput(together), throughput(runs)) if comparable else None,
            Ratio.of(tokens_per_s(together), tokens_per_s(runs)) if comparable else None,
            _number([max(run.peak_mb or 0 for run in runs)]),
            _number([run.start_s or 0 for run in runs], 1),
        )


def _table(title: str, labels: list[str], figures: list[str], rows: Rows) -> Table:
    columns = [Column(label, overflow="fold") for label in labels]
    columns += [Column(figure, justify="right", overflow="fold") for figure in figures]
    table = Table(
        *columns, title=title, title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True
    )
    previous = None
    for first, *rest in rows:
        cells = [first if first != previous else None, *rest]
        table.add_row(*("" if cell is None else str(cell) for cell in cells))
        previous = first
    return table


def _number(runs: Sequence[float], decimals: int = 0) -> str | None:
    return f"{median(runs):.{decimals}f}" if any(runs) else None


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.0%}"


def _fraction(count: int, total: int) -> str | None:
    return f"{count}/{total}" if total else None
