"""`/metrics`. No label holds anything that a client wrote."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import structlog
import trio
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily

from gnusnode import __version__
from gnusnode.base import failures
from gnusnode.base.constants import Json
from gnusnode.base.errors import StorageError
from gnusnode.base.home import write_output
from gnusnode.inference.chat.job import Answer

log = structlog.get_logger()

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PREFIX = "gnusnode"
_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_SPECIALIST = ("tenant", "specialist", "version")
_CONFIDENCES = (0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99)


class NodeStatus(TypedDict, total=False):
    """The services' part of `GET /gnus/v1/status`. The gauges and the fleet's report read it."""

    version: str
    peer_id: str
    name: str
    labels: tuple[str, ...]
    faults: list[str]
    safe_mode: bool
    profile: Json
    vtg: Json
    specialists: list[Json]
    # None on a node with no model
    exact: bool | None
    model: Json | None
    engine: Json | None
    policy: Json | None
    # Empty on a node that is in no swarm, and `swarm` is left out
    addresses: list[str]
    peers: list[Json]
    events: Json
    last_sync: float | None
    swarm: Json


class Metrics:
    """The Prometheus registry, and the counters that requests raise."""

    def __init__(self, status: Callable[[], NodeStatus]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._status = status
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(namespace=_PREFIX, registry=registry)
        self._requests = self._counter("requests", "Requests; 499 is a hang-up.", "route", "status")
        self._answers = self._counter("answers", "Answers; `length` was cut off.", "finish_reason")
        self._invalid = self._counter("invalid_answers", "Answers that failed.", "verifier")
        self._repairs = self._counter("repairs", "Attempts to repair an answer.")
        self._tokens = self._counter(
            "tokens", "Prompt, cached (of those), output, embedded.", "kind"
        )
        self._passes = self._counter("passes", "Model passes that produced tokens.")
        self._priced = self._counter("priced_seconds", "Decoding, on the cost curve.", "decoding")
        self._by_drafter = self._counter("draft_tokens", "By drafter.", "drafter", "stage")
        self._by_position = self._counter("draft_positions", "By position.", "position", "stage")
        self._shadow = self._counter("shadow_tokens", "Drafts in shadow mode.", "drafter", "stage")
        self._first_token = self._histogram("first_token_seconds", "Queueing, then the prompt.")
        self._decode = self._histogram(
            "decode_seconds", "From an answer's first token to its last."
        )
        self._by_specialist = self._counter(
            "specialist_answers", "Answers that a specialist wrote.", *_SPECIALIST
        )
        self._confidence = Histogram(
            f"{_PREFIX}_confidence",
            "The chance that a specialist's answer is right.",
            ["tenant", "specialist"],
            buckets=_CONFIDENCES,
            registry=registry,
        )

    def count_request(self, route: str, status: int) -> None:
        self._requests.labels(route, status).inc()

    def count_answer(self, tenant: str, answer: Answer) -> None:
        self._answers.labels(answer.ending).inc()
        self._repairs.inc(answer.repairs)
        for verifier, verdict in answer.verdicts.items():
            self._invalid.labels(verifier).inc(not verdict.ok)
        self._tokens.labels("prompt").inc(answer.prompt_tokens)
        self._tokens.labels("cached").inc(answer.cached_tokens)
        self._tokens.labels("output").inc(len(answer.tokens))
        self._first_token.observe((answer.timings.queue_ms + answer.timings.prompt_ms) / 1000)
        self._decode.observe(answer.timings.decode_ms / 1000)
        self._count_drafts(answer)
        if specialist := answer.specialist:
            self._by_specialist.labels(tenant, specialist.name, specialist.version).inc()
            if answer.confidence is not None:
                self._confidence.labels(tenant, specialist.name).observe(answer.confidence)

    def count_embedded(self, tokens: int) -> None:
        self._tokens.labels("embedded").inc(tokens)

    def render(self, sees: Callable[[str], bool], devices: Sequence[Json] = ()) -> bytes:
        """`devices` are as in the fleet's list."""
        return generate_latest(_Visible([*self._registry.collect(), *_of_fleet(devices)], sees))

    async def write(self, path: Path, devices: Sequence[Json] = ()) -> str | None:
        """Returns any fault. node_exporter is another user, and must never see half a file."""
        text = self.render(lambda tenant: True, devices)
        try:
            # A pipe blocks until it has a reader.
            await trio.to_thread.run_sync(write_output, path, [text], 0o644, abandon_on_cancel=True)
        except StorageError as error:
            log.warning("cannot write metrics", cause=str(error))
            return f"api.metrics_file is not kept up to date. {error}"
        return None

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        model = status.get("model") or {"name": "none", "kernels": "none"}
        build = {"version": __version__, "model": model["name"], "kernels": model["kernels"]}
        yield InfoMetricFamily(f"{_PREFIX}_build", "Version, model and kernels.", build)
        for family, name, doc, value in _figures(status):
            yield family(f"{_PREFIX}_{name}", doc, value)
        held = GaugeMetricFamily(f"{_PREFIX}_specialist_info", "Installed.", labels=_SPECIALIST)
        matches = CounterMetricFamily(
            f"{_PREFIX}_specialist_requests",
            "Requests for its job. Those that it missed got the bare model.",
            labels=["tenant", "specialist", "match"],
        )
        for each in status.get("specialists", ()):
            held.add_metric([each["tenant"], each["name"], str(each["version"])], 1)
            for match in ("named", "exact", "near", "missed"):
                matches.add_metric([each["tenant"], each["name"], match], each[match])
        yield from (held, matches)
        bugs = CounterMetricFamily(f"{_PREFIX}_internal_errors", "Bugs met.", labels=["part"])
        for part, count in failures.counts().items():
            bugs.add_metric([part], count)
        yield bugs

    def _count_drafts(self, answer: Answer) -> None:
        account = answer.account
        self._passes.inc(account.passes)
        self._priced.labels("actual").inc(account.priced_ms / 1000)
        self._priced.labels("plain").inc(account.plain_ms / 1000)
        for position, (drafted, accepted) in enumerate(account.by_position, 1):
            _count_stages(self._by_position, str(position), drafted, accepted)
        for drafter, tally in account.by_drafter.items():
            _count_stages(self._by_drafter, drafter, tally.scheduled, tally.accepted)
        for drafter, tally in answer.shadow.by_drafter.items() if answer.shadow else ():
            _count_stages(self._shadow, drafter, tally.scheduled, tally.accepted)

    def _counter(self, name: str, doc: str, *labels: str) -> Counter:
        return Counter(f"{_PREFIX}_{name}", doc, labels, registry=self._registry)

    def _histogram(self, name: str, doc: str) -> Histogram:
        return Histogram(f"{_PREFIX}_{name}", doc, buckets=_SECONDS, registry=self._registry)


@dataclass(frozen=True)
class _Visible:
    """Metrics, without the samples of tenants that a caller may not see."""

    families: list[Metric]
    sees: Callable[[str], bool]

    def collect(self) -> Iterator[Metric]:
        for family in self.families:
            family.samples = [
                sample
                for sample in family.samples
                if "tenant" not in sample.labels or self.sees(sample.labels["tenant"])
            ]
            yield family


def _figures(status: NodeStatus) -> Iterator[tuple[Callable[..., Metric], str, str, float]]:
    gauge, counter = GaugeMetricFamily, CounterMetricFamily
    if vtg := status.get("vtg"):
        yield gauge, "vtg_edges", "Edges in use.", vtg["edges"]
        yield gauge, "vtg_bytes", "The shard's size on disk.", vtg["bytes"]
        yield gauge, "vtg_budget_bytes", "The shard's budget.", vtg["budget_bytes"]
        yield counter, "disk_written_bytes", "By the shard.", vtg["written_bytes"]
    if engine := status.get("engine"):
        yield gauge, "running_requests", "Requests that have a slot.", engine["running"]
        yield gauge, "queued_requests", "Requests that wait for one.", engine["queued"]
    if swarm := status.get("swarm"):
        yield gauge, "peers", "Members that this node knows.", len(status["peers"])
        yield gauge, "last_sync_timestamp_seconds", "0 if never.", status["last_sync"] or 0
        yield counter, "network_sent_bytes", "To peers.", swarm["bytes_sent"]
        yield counter, "network_received_bytes", "From peers.", swarm["bytes_received"]


def _of_fleet(devices: Sequence[Json]) -> list[Metric]:
    def gauge(name: str, doc: str, *labels: str) -> GaugeMetricFamily:
        labels = ("device", "peer_id", *labels)
        return GaugeMetricFamily(f"{_PREFIX}_fleet_{name}", doc, labels=labels)

    online = gauge("online", "1 if the device is.")
    faults = gauge("faults", "How many it has.")
    age = gauge("age_seconds", "Since it gave its figures.")
    own = gauge("answers", "Since its settings changed.", "count")
    taught = gauge("specialist_answers", "Since that version began.", *_SPECIALIST, "count")
    for device in (each for each in devices if not each["revoked"]):
        who = [device["name"] or "", device["peer_id"]]
        online.add_metric(who, device["online"])
        faults.add_metric(who, len(device["faults"]))
        if device["age_s"] is None:
            continue
        age.add_metric(who, device["age_s"])
        for name, number in (device["answers"] or {}).items():
            own.add_metric([*who, name], number)
        for each in device["specialists"]:
            version = [each["tenant"], each["name"], str(each["version"])]
            for name, number in each.get("answers", {}).items():
                taught.add_metric([*who, *version, name], number)
    return [online, faults, age, own, taught] if devices else []


def _count_stages(counter: Counter, label: str, drafted: int, accepted: int) -> None:
    counter.labels(label, "drafted").inc(drafted)
    counter.labels(label, "accepted").inc(accepted)
