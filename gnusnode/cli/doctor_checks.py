"""What `gnusnode doctor` looks at. It changes nothing, and works with a daemon or without one."""

import multiprocessing
import os
import platform
import shutil
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple

from gnusnode.base.constants import CLOCK_SET_AFTER, MB, Json
from gnusnode.base.errors import GnusError
from gnusnode.base.home import Home
from gnusnode.base.tenants import read_key
from gnusnode.cli.client import NoNode, get
from gnusnode.inference.model.default import choose_model
from gnusnode.inference.model.files import cache
from gnusnode.inference.model.kernels import library
from gnusnode.inference.model.llama.threads import cpu_quotas
from gnusnode.node.config import Config, load_config
from gnusnode.swarm.protocol.address import from_setting

RUNTIME_MB = 350  # what a node needs beside its model, with the default context
DIAL_S = 5
NEED_SETTINGS = ("Model", "Budgets", "Permissions", "Bootstrap")


class Diagnosis(NamedTuple):
    """The result of one check."""

    level: Literal["ok", "warn", "fail"]
    text: str


@dataclass(frozen=True)
class DoctorContext:
    """What the checks inspect."""

    home: Home
    config: Config
    status: Json | None  # if a daemon is running


def run_checks(home: Home, overrides: Sequence[str]) -> Iterator[tuple[str, Diagnosis]]:
    checks = CHECKS
    try:
        config = load_config(home, overrides)
        config = replace(config, model=choose_model(config.model, home))
    except GnusError as error:
        config = Config()
        checks = {subject: CHECKS[subject] for subject in CHECKS if subject not in NEED_SETTINGS}
        yield "Settings", Diagnosis("fail", f"{error} Checks that need them are left out.")
    status, diagnosis = _ask_daemon(home)
    yield "Daemon", diagnosis
    for subject, check in checks.items():
        try:
            for diagnosis in check(DoctorContext(home, config, status)):
                yield subject, diagnosis
        except (GnusError, OSError) as error:
            yield subject, Diagnosis("fail", str(error))


def _ask_daemon(home: Home) -> tuple[Json | None, Diagnosis]:
    try:
        status = get(home, "/gnus/v1/status")
    except GnusError as error:
        return None, Diagnosis("warn" if isinstance(error, NoNode) else "fail", str(error))
    if trouble := status["trouble"] or status["vtg"]["fault"]:
        return status, Diagnosis("fail", f"{trouble} The daemon's log says more.")
    return status, Diagnosis("ok", f"gnusnode {status['version']} is running.")


def _faults(context: DoctorContext) -> Iterator[Diagnosis]:
    status = context.status or {}
    faults = [*status.get("faults", ()), status.get("swarm", {}).get("other_models")]
    for fault in dict.fromkeys(faults):
        if fault and fault != status["trouble"]:
            yield Diagnosis("warn", fault)


def _cpu(context: DoctorContext) -> Iterator[Diagnosis]:
    cores = min([len(os.sched_getaffinity(0)), *cpu_quotas()])
    threads = context.config.model.threads
    if threads and threads > cores:
        fix = f"Set model.threads to {cores} or less: threads that wait for a core are very slow."
        yield Diagnosis("warn", f"{threads} threads on {cores} cores. {fix}")
    else:
        yield Diagnosis("ok", f"{platform.machine()}, {cores} cores.")


def _build(context: DoctorContext) -> Iterator[Diagnosis]:
    """A build for another CPU kills the process that runs it, so a child tries it first."""
    child = multiprocessing.get_context("fork").Process(target=_try_build, args=[context.config])
    child.start()
    child.join()
    fix = "Build it again: run `make`, or `pip install --force-reinstall --no-deps` the file that "
    fix += "deploy/llama-wheel.sh prints."
    if child.exitcode == -signal.SIGILL:
        yield Diagnosis("fail", f"It was built for a newer CPU, and dies on this one. {fix}")
        return
    from gnusnode.inference.model.llama import backend

    backend.start()
    if backend.is_portable():
        yield Diagnosis("ok", "It picks its code for the CPU that it starts on.")
    else:
        yield Diagnosis("warn", f"It was built for one CPU, and dies on older ones. {fix}")


def _try_build(config: Config) -> None:
    from gnusnode.inference.model.llama import backend
    from gnusnode.inference.model.llama.context import LlamaContext
    from gnusnode.inference.model.llama.kernel_selection import probe

    with suppress(GnusError):  # other checks name these
        backend.start()
        if not backend.is_portable() and (path := cache.find(config.model.name)):
            probe(LlamaContext(path, replace(config.model, threads=1, gpu_layers=0), 1, ours=False))


def _kernels(context: DoctorContext) -> Iterator[Diagnosis]:
    if model := context.status and context.status["model"]:
        name, cause = model["kernels"], model["fallback"]
    else:
        try:
            name, cause = library.load().name, None
        except library.NoKernels as error:
            name, cause = "stock", str(error)
    if cause:
        yield Diagnosis("warn", f"Ours are not in use, so drafts gain less: {cause}.")
    else:
        yield Diagnosis("ok", f"{name}.")


def _model(context: DoctorContext) -> Iterator[Diagnosis]:
    settings = context.config.model
    if context.status and context.status["model"]:
        yield Diagnosis("ok", f"{context.status['model']['name']} is loaded.")
    elif settings.name == "none":
        yield Diagnosis("ok", "None: this node only helps others to meet.")
    elif path := cache.find(settings.name):
        cache.fingerprint(path)  # It refuses a cached file that has changed.
        size_mb = -(-path.stat().st_size // MB)
        if size_mb > (settings.budget_mb or size_mb):
            yield Diagnosis(
                "fail", f"{size_mb} MB is over model.budget_mb. Raise it, or go smaller."
            )
        else:
            yield Diagnosis("ok", f"{settings.name}, {size_mb} MB.")
    else:
        yield Diagnosis("warn", f"Not here yet. Run `gnusnode model pull {settings.name}`.")


def _budgets(context: DoctorContext) -> Iterator[Diagnosis]:
    config = context.config
    folder = next(path for path in (context.home.path, *context.home.path.parents) if path.exists())
    free_mb, wanted_mb = shutil.disk_usage(folder).free // MB, config.vtg.budget_mb
    if free_mb < wanted_mb:
        fix = "Free some, or lower vtg.budget_mb."
        yield Diagnosis("warn", f"The shard may take {wanted_mb} MB; the disk has {free_mb}. {fix}")
    else:
        yield Diagnosis("ok", f"{free_mb:,} MB of disk are free, for a shard of {wanted_mb} MB.")
    path = cache.find(config.model.name) if config.model.name != "none" else None
    needed_mb = RUNTIME_MB + (path.stat().st_size // MB if path else 0)
    memory_mb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // MB
    if memory_mb < needed_mb:
        fix = "Use smollm2-135m, or lower model.context."
        yield Diagnosis("warn", f"It needs about {needed_mb} MB of memory, of {memory_mb}. {fix}")
    else:
        yield Diagnosis("ok", f"{memory_mb:,} MB of memory, for a need of about {needed_mb} MB.")


def _permissions(context: DoctorContext) -> Iterator[Diagnosis]:
    config, home = context.config, context.home.path
    keys = [config.swarm.key_file, *(tenant.key_file for tenant in config.tenants.values())]
    api_keys = [tenant.api_key_file for tenant in config.tenants.values()]
    for key in filter(None, keys):
        read_key(key)
    private: list[Path] = [home] * home.exists() + [path for path in keys + api_keys if path]
    problems = [
        Diagnosis("warn", f"Other users can read {path}. Run `chmod o= {path}`.")
        for path in private
        if path.stat().st_mode & 0o004
    ]
    if home.exists() and not os.access(home, os.W_OK):
        problems.append(Diagnosis("fail", f"Cannot write to {home}. Check its owner and its disk."))
    yield from problems or [Diagnosis("ok", "The home and the keys are private.")]


def _clock(context: DoctorContext) -> Iterator[Diagnosis]:
    now = datetime.now(UTC)
    if now.timestamp() < CLOCK_SET_AFTER:
        fix = "The swarm does not mind, but a pull does. Run `timedatectl set-ntp true`."
        yield Diagnosis("warn", f"It says {now:%Y-%m-%d}, which is past. {fix}")
    else:
        yield Diagnosis("ok", f"{now:%Y-%m-%d %H:%M} UTC.")


def _bootstrap(context: DoctorContext) -> Iterator[Diagnosis]:
    """The daemon knows why a peer refused it. Without one, only the port can be tried."""
    status = context.status or {}
    members = {peer["peer_id"] for peer in status.get("peers", ())}
    causes = dict(status.get("swarm", {}).get("unreachable", {}))
    for text in context.config.swarm.bootstrap:
        address = from_setting("bootstrap", text)
        if address.peer in causes:
            yield Diagnosis("fail", f"{text}: {causes.pop(address.peer)}.")
        elif address.peer in members:
            yield Diagnosis("ok", f"{text} is a member.")
        else:
            try:
                socket.create_connection((address.host, address.port), DIAL_S).close()
                yield Diagnosis("ok", f"{text} accepts connections.")
            except OSError as error:
                fix = "Check that it runs with --listen, and that no firewall is between."
                yield Diagnosis("fail", f"{text}: {error.strerror or error}. {fix}")
    for peer_id, cause in causes.items():
        yield Diagnosis("warn", f"{peer_id}: {cause}.")


CHECKS: dict[str, Callable[[DoctorContext], Iterator[Diagnosis]]] = {
    "Faults": _faults,
    "CPU": _cpu,
    "llama.cpp": _build,
    "Kernels": _kernels,
    "Model": _model,
    "Budgets": _budgets,
    "Permissions": _permissions,
    "Clock": _clock,
    "Bootstrap": _bootstrap,
}
