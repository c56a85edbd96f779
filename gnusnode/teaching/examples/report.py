"""An evaluation's report, for people and for scripts."""

from collections.abc import Iterator
from dataclasses import asdict

from gnusnode.base.constants import Json
from gnusnode.teaching.examples.evaluation import FITS, SURE, Evaluation, Result, Share
from gnusnode.teaching.examples.judge import no_tool_fits

SHOWN_FIELDS = 12
SHOWN_CONFUSIONS = 5
SHOWN_ANSWERS = 3
_WIDTH = 100


def as_json(report: Evaluation, none_fits: Share | None = None) -> Json:
    families = {name: _figures(part) for name, part in report.by_family().items()}
    return _figures(report) | {
        "none_fits": none_fits and _share(none_fits),
        "families": families,
        "answers": [*map(_answer, report.results)],
    }


def _figures(report: Evaluation) -> Json:
    rated = {"surer_half": _share(report.surer_half()), "sure": _share(report.sure())}
    return _share(report.right) | {
        "refused": sum(result.reply.refusal is not None for result in report.results),
        "unanswered": len(report.outages),
        "cut_short": sum(result.reply.cut_short for result in report.results),
        "latency_ms": {"median": report.latency_ms(0.5), "p95": report.latency_ms(0.95)},
        "specialists": report.specialists(),
        "confidence": rated if report.surer_half().total else None,
        "fields": {name: _share(share) for name, share in report.fields().items()},
        "confusions": [
            {"field": field.name, "wanted": field.wanted, "got": field.got, "count": count}
            for field, count in report.confusions()
        ],
    }


def _share(share: Share) -> Json:
    return asdict(share) | {"share": share.value, "interval": share.interval}


def _answer(result: Result) -> Json:
    example, reply = result.example, result.reply
    shown = ("message", "cut_short", "confidence", "specialist", "refusal", "outage")
    return {
        "id": example.id,
        "family": example.family,
        "right": None if reply.outage else result.right,
        "ms": round(reply.ms, 1),
        **{key: getattr(reply, key) for key in shown},
        "wrong_fields": [field.name for field in result.fields if not field.right],
    }


def as_text(report: Evaluation, none_fits: Share | None = None) -> str:
    """It quotes answers, so escape it for a terminal."""
    families = report.by_family()
    sections = ["\n".join(_section(name, part)) for name, part in families.items()]
    if len(families) > 1:
        totals = {name: part.right for name, part in families.items()} | {"All": report.right}
        width = max(map(len, totals))
        sections.append("\n".join(f"{n:<{width}}  {headline(s)}" for n, s in totals.items()))
    if none_fits:
        sections.append(
            f"Of all rows, if an empty answer and a confidence under {FITS} both mean that none "
            f"fits: {_fraction(none_fits)} are right."
        )
    return "\n\n".join(sections)


def headline(share: Share) -> str:
    if not share.total:
        return "no answers"
    low, high = share.interval
    return (
        f"{share.value:.0%} wholly right "
        f"({share.right} of {share.total}; 95% interval {low:.0%} to {high:.0%})"
    )


def _section(name: str, report: Evaluation) -> Iterator[str]:
    yield f"{name}: {headline(report.right)}"
    yield from (f"  {note}" for note in _notes(report))
    wrong = [each for each in report.results if not (each.right or each.reply.outage)]
    blocks = {
        "Right, by field or argument": _field_rows(report),
        "Commonest confusions": [
            f"{count:>3} x {field.name}: {_short(field.got, 40)} for {_short(field.wanted, 40)}"
            for field, count in report.confusions()[:SHOWN_CONFUSIONS]
            if count > 1
        ],
        "Some wrong answers": [
            line for result in wrong[:SHOWN_ANSWERS] for line in _wrong_answer(result)
        ],
    }
    for title, lines in blocks.items():
        if lines:
            yield from ("", f"  {title}", *(f"    {line}" for line in lines))


def _notes(report: Evaluation) -> Iterator[str]:
    results = report.results
    for specialist, count in report.specialists().items():
        yield f"The specialist {specialist} gave {count} of the answers."
    if (half := report.surer_half()).total:
        yield f"Right, of the surer half: {_fraction(half)}."
        yield f"Right, at a confidence of {SURE} or more: {_fraction(report.sure())}."
    if (median := report.latency_ms(0.5)) is not None:
        yield f"Latency: median {median:,.0f} ms, 95% within {report.latency_ms(0.95):,.0f} ms."
    if refusals := [result.reply.refusal for result in results if result.reply.refusal]:
        yield f"Refused, so wrong: {len(refusals)}. The first: {_short(refusals[0], 200)}"
    if outages := report.outages:
        yield f"Not answered, so not counted: {len(outages)}. The first: {_short(outages[0], 200)}"
    if cut := sum(result.reply.cut_short for result in results):
        yield f"Cut short by max_tokens, the context or a filter: {cut}."
    if declined := sum(no_tool_fits(result.example) for result in results):
        yield f"Right in any words, so long as no tool is called: {declined}."
    if unchecked := sum(bool(result.example.model_labelled) for result in results):
        yield f"Model-labelled, so right only means that the two models agree: {unchecked}."


def _field_rows(report: Evaluation) -> list[str]:
    fields = [(_short(name, 40), share) for name, share in report.fields().items()]
    width = max((len(name) for name, _ in fields[:SHOWN_FIELDS]), default=0)
    rows = [f"{name:<{width}}  {_fraction(share)}" for name, share in fields[:SHOWN_FIELDS]]
    if more := len(fields[SHOWN_FIELDS:]):
        rows.append(f"and {more} more, with no more mistakes than these; --json has them all")
    return rows


def _wrong_answer(result: Result) -> Iterator[str]:
    yield f"{result.example.where}: {_short(result.example.question, _WIDTH)}"
    if result.reply.refusal:
        yield f"  refused: {_short(result.reply.refusal, _WIDTH)}"
    for field in result.fields:
        if not field.right:
            yield f"  {field.name}: {_short(field.got, 60)}, should be {_short(field.wanted, 60)}"


def _fraction(share: Share) -> str:
    return f"{share.value:.0%} ({share.right} of {share.total})" if share.total else "no answers"


def _short(text: str, width: int) -> str:
    text = " ".join(text.split())
    return text if len(text) <= width else f"{text[: width - 3]}..."
