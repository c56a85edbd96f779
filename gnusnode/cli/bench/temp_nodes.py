"""Throwaway nodes that differ only in what they have learned."""

import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import trio

from gnusnode.base.constants import Json
from gnusnode.base.home import Home, VersionedJsonFile, replace_file
from gnusnode.cli.bench.process import ServerProcess, run_command, serving_node
from gnusnode.cli.bench.workload import BenchError, digest, mixed, prompt_digest
from gnusnode.inference.model.files import cache
from gnusnode.inference.model.progress import Progress
from gnusnode.inference.policy.store import FILE as POLICY_FILE
from gnusnode.teaching.examples.asking import ask_all, in_thread
from gnusnode.teaching.examples.client import RequestFailed
from gnusnode.teaching.examples.example import Example

LOOPBACK = "/ip4/127.0.0.1/tcp/0"
SYNC_S = 60.0  # the most that a newcomer gets
SETTLED_S = 10.0  # it has synced once nothing has changed for this long
KEPT_SNAPSHOTS = 4

_JOIN_S = 60
_WARMING_CLIENTS = 4
_KEY = "bench.key"
_COSTS = "costs.json"
_NOT_COPIED = shutil.ignore_patterns("config.toml", "*.sock")


class TempNodes:
    """Starts each node on a fresh home, with the same model and settings."""

    def __init__(self, model: str, settings: Sequence[str], snapshot: Path) -> None:
        """`settings` are KEY=VALUE. `snapshot` is the warm home, of which nodes get copies."""
        self._model = model
        self._settings = tuple(settings)
        self._snapshot = snapshot.absolute()
        self._served = VersionedJsonFile(self._snapshot / "warmed.json", dict[str, list[str]])
        self._curves: dict[tuple[str, ...], Json] = {}

    @property
    def served(self) -> set[str]:
        """The digests of the prompts that the snapshot has learned from."""
        return set((self._served.read() or {}).get("prompts", ()))

    def warm(self, cases: Sequence[Example], progress: Progress, train_minutes: float = 0) -> None:
        """Have the snapshot answer those that are new to it, and train an MTP head on them."""
        served = self.served
        if new := [case for case in mixed(cases) if prompt_digest(case) not in served]:
            self._answer(new, served, progress, train_minutes)
        if train_minutes and not any(self._snapshot.glob("heads/*/*.safetensors")):
            raise BenchError(
                f"The warm node in {self._snapshot} has no head. A head learns only from requests "
                "that are new to it: give it more of them, or delete that folder."
            )

    def _answer(
        self, new: Sequence[Example], served: set[str], progress: Progress, train_minutes: float
    ) -> None:
        async def learn(case: Example) -> None:
            try:
                await in_thread(node.client.ask, case.request | {"temperature": 0})
            except RequestFailed as error:
                raise BenchError(f"The node refused {case.id}: {error}") from None
            served.add(prompt_digest(case))

        progress("Warming", 0, len(new))
        flags = ["--listen", LOOPBACK] if train_minutes else []  # only a member can publish
        try:
            with self._running(self._snapshot, (), flags) as node:
                trio.run(ask_all, learn, new, progress, "Warming", _WARMING_CLIENTS)
                if train_minutes:
                    progress("Training a head", 0, 1)
                    self._train(train_minutes)
        finally:
            self._served.write({"prompts": sorted(served)})

    def _train(self, minutes: float) -> None:
        arguments = ["--traffic", "--publish", "--drafter=frozen_micro_mtp", f"--minutes={minutes}"]
        settings = f"model.name={self._model}", *self._settings
        run_command("train", self._snapshot, settings, arguments)

    @contextmanager
    def node(
        self,
        *,
        warm: bool,
        tuned: bool = True,
        settings: tuple[str, ...] = (),
        flags: Sequence[str] = (),
    ) -> Iterator[ServerProcess]:
        with tempfile.TemporaryDirectory(prefix="gnus-") as folder:
            home = Path(folder)
            if warm:
                with Home(self._snapshot).lock():
                    shutil.copytree(self._snapshot, home, ignore=_NOT_COPIED, dirs_exist_ok=True)
                if not tuned:
                    (home / POLICY_FILE).unlink(missing_ok=True)
            elif (choice := self._snapshot / "kernels.json").exists():
                shutil.copy(choice, home)
            with self._sharing_cost_curve(home, settings, flags) as server:
                yield server

    @contextmanager
    def newcomer(self) -> Iterator[ServerProcess]:
        """A fresh node that has synced with a warm one, which has left again."""
        with ExitStack() as stack:
            with self.node(warm=True, flags=["--listen", LOOPBACK]) as warm_node:
                address = warm_node.client.get("/gnus/v1/status")["addresses"][0]
                node = stack.enter_context(self.node(warm=False, flags=["--bootstrap", address]))
                _wait_for_a_peer(node)
                _wait_for_sync(node)
            yield node

    @contextmanager
    def _sharing_cost_curve(
        self, home: Path, settings: Sequence[str], flags: Sequence[str]
    ) -> Iterator[ServerProcess]:
        """Nodes on the same kernels get the first one's cost curve, so prices compare."""
        device = tuple(setting for setting in settings if setting.startswith("model."))
        own, kept = (VersionedJsonFile(folder / _COSTS, Json) for folder in (home, self._snapshot))
        first = device not in self._curves
        if curve := kept.read() if first else self._curves[device]:
            own.write(curve)
        with self._running(home, settings, flags) as server:
            if first:
                self._curves[device] = server.client.get("/gnus/v1/status")["engine"]["costs"]
                if not device and (curve := own.read()):  # absent if the machine was busy
                    kept.write(curve)
            yield server

    @contextmanager
    def _running(
        self, home: Path, settings: Sequence[str], flags: Sequence[str] = ()
    ) -> Iterator[ServerProcess]:
        every = f"swarm.key_file={self._key_file()}", *self._settings, *settings
        with serving_node(home, self._model, every, flags) as server:
            yield server

    def _key_file(self) -> Path:
        """States are hashed with the swarm's key, so the key belongs to the snapshot."""
        key = self._snapshot / _KEY
        if not key.exists():
            with Home(self._snapshot).lock():
                replace_file(key, secrets.token_hex(32).encode())
        return key


def kept_snapshot(
    model: Path, settings: Sequence[str], warm: Sequence[Example], train_minutes: float = 0
) -> Path:
    """Where the cache keeps the warm home for this model, these settings and these requests."""
    learning = sorted(setting for setting in settings if not setting.startswith("model.threads="))
    learning += [f"train {train_minutes}"] if train_minutes else []
    name = digest([cache.fingerprint(model).hex(), learning, [case.request for case in warm]])
    snapshot = cache.cache_folder() / "bench" / name
    try:
        snapshot.mkdir(mode=0o700, parents=True, exist_ok=True)
        snapshot.touch()
        others = [folder for folder in snapshot.parent.iterdir() if folder != snapshot]
        others.sort(key=lambda folder: folder.stat().st_mtime, reverse=True)
        for folder in others[KEPT_SNAPSHOTS - 1 :]:
            shutil.rmtree(folder)
    except OSError as error:
        raise BenchError(
            f"Cannot use {error.filename}: {error.strerror}. Try --snapshot."
        ) from None
    return snapshot


def _wait_for_a_peer(node: ServerProcess) -> None:
    deadline = time.monotonic() + _JOIN_S
    while not node.client.get("/gnus/v1/status")["peers"]:
        if time.monotonic() > deadline:
            raise BenchError(f"The newcomer did not join the warm node within {_JOIN_S} s.")
        time.sleep(0.05)


def _wait_for_sync(node: ServerProcess) -> None:
    began = changed = time.monotonic()
    learned = None
    while time.monotonic() < min(began + SYNC_S, changed + SETTLED_S):
        status = node.client.get("/gnus/v1/status")
        now = status["vtg"]["heard_edges"], status["profile"]["drafter_backends"]
        if now != learned:
            learned, changed = now, time.monotonic()
        time.sleep(0.5)
