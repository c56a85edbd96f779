"""A fleet in one process, on a virtual clock, that is cheap enough to run thousands of times.

Real: the operator's commands and the daemon's half of them, the handshake, revocations, the
exchange of manifests, the rollout, the folder of files, the store of specialists, and each home.
Stand-ins: sockets, the transfer of chunks, the survey of `fleet status`, GGUF files and the model.
"""

import errno
import json
import os
import queue
import shutil
import threading
from contextlib import ExitStack, asynccontextmanager, contextmanager, nullcontext, suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import trio

from gnusnode.base.errors import GnusError, SettingError
from gnusnode.base.home import Home
from gnusnode.base.tenants import load_tenants
from gnusnode.base.wakeup import Wakeup
from gnusnode.fleet.manifest.applied import read_applied
from gnusnode.fleet.manifest.rollout import Checked
from gnusnode.fleet.service import FleetServices
from gnusnode.inference.api.backend import Upload
from gnusnode.node.admin.fleet import fleet_controls
from gnusnode.node.admin.swarm import swarm_controls
from gnusnode.swarm.files.chunked_file import INDEX
from gnusnode.swarm.files.exchange import Open
from gnusnode.swarm.membership.handshake import HELLO, HandshakeRefused, Introduction
from gnusnode.swarm.membership.roster import PROFILES, Announcement, Neighbour
from gnusnode.swarm.protocol.identity import Identity
from gnusnode.swarm.protocol.network import Frames, Unreachable
from gnusnode.swarm.protocol.profile import DeviceInfo, Profile
from gnusnode.swarm.protocol.wire import BadPeer, sign
from gnusnode.swarm.settings import SwarmSettings
from gnusnode.swarm.swarm import Swarm
from gnusnode.teaching.specialists.card import Card
from gnusnode.teaching.specialists.settings import SpecialistSettings
from gnusnode.teaching.specialists.store import SpecialistStore

WEIGHTS = b"the model's file"
MODEL = SimpleNamespace(
    name="tiny", fingerprint=sha256(WEIGHTS).digest(), settings=SimpleNamespace(name="tiny")
)
UNUSABLE = "model.stop_tokens"  # every device refuses it
REDIAL_S = 0.5


class Pipe:
    """One end of a stream."""

    def __init__(self):
        self.data, self.closed, self.other, self._arrived = b"", False, self, Wakeup()

    @classmethod
    def pair(cls):
        near, far = cls(), cls()
        near.other, far.other = far, near
        return near, far

    async def read(self, count):
        while len(self.data) < count:
            if self.closed:
                raise Unreachable("it hung up")
            await self._arrived.wait()
        data, self.data = self.data[:count], self.data[count:]
        return data

    async def write(self, data):
        self.other.data += data
        self.other._arrived.set()

    def close(self):
        for end in self, self.other:
            end.closed = True
            end._arrived.set()


class Device:
    """A home, and while `on` its services. It is their transport, file exchange and target too."""

    def __init__(self, fleet, name, labels=(), serves=True):
        self.fleet, self.name, self.labels = fleet, name, labels
        self.identity = Identity(sha256(name.encode()).digest())
        self.peer_id, self.home = self.identity.peer_id, Home(fleet.folder / name)
        self.model = MODEL if serves else None
        self.on, self.full, self.host = False, False, self
        named = {"model": MODEL.name, "fingerprint": MODEL.fingerprint.hex()} if serves else {}
        self.announcement = Announcement(Profile(**named), (), DeviceInfo("", name, labels))
        self.envelope = sign(self.identity, f"/gnus/gnus/{PROFILES.name}", self.announcement)

    async def start(self):
        hub, key_file = self.fleet.hub, self.fleet.key_file
        self.home.path.mkdir(exist_ok=True)
        address = f"/ip4/127.0.0.1/tcp/1/p2p/{hub.peer_id}"
        where = {"listen" if self is hub else "bootstrap": (address,)}
        settings = SwarmSettings(key_file=key_file, **where)
        tenants = load_tenants(self.home, {}, key_file)
        self.swarm = Swarm(self.home, settings, self.identity, tenants, self.profile)
        self.layer, self.finders = read_applied(self.home).layer, []
        self.store = SpecialistStore(self.home, SpecialistSettings(), None)
        await self.store.load_all(["default"])
        self.services = FleetServices(
            self.home, self.swarm, self.fleet.key, self, self, None, lambda tenant: True
        )
        self.swarm.transport = self.swarm.network._transport = self
        self.controls = {
            **fleet_controls(self.services, None),
            **swarm_controls(self.swarm, None),
        }
        self._tasks = await self.fleet.nursery.start(self._run)
        self.on = True
        self.services.rollout.wake()

    async def kill(self):
        """Nothing is saved on the way out."""
        self.on, was_full, self.full = False, self.full, True
        self.hang_up_on_all()
        self._tasks.cancel_scope.cancel()
        await self._ended.wait()
        self.full = was_full

    async def _run(self, task_status):
        self._ended = trio.Event()
        async with trio.open_nursery() as nursery:
            for task in self.services.tasks:
                nursery.start_soon(task)
            task_status.started(nursery)
        self._ended.set()

    def back_up(self):
        files = (each for each in self.home.path.rglob("*") if each.is_file())
        return {each: each.readlink() if each.is_symlink() else each.read_bytes() for each in files}

    def restore(self, backup, *, over):
        """`over` the home that is there, as tar does; else in its place."""
        if not over:
            shutil.rmtree(self.home.path)
        for path, content in backup.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            (path.symlink_to if isinstance(content, Path) else path.write_bytes)(content)

    def profile(self):
        return self.announcement.profile

    def learn_of(self, other):
        if other is not self:
            self.swarm.roster.announce(other.announcement, other.envelope)

    @property
    def neighbours(self):
        return [self.fleet.by_id[peer] for peer in self.swarm.roster.neighbours]

    def survey(self):
        """`GET /gnus/v1/fleet`, which also tells the node of the members that others know."""
        for each in self.neighbours:
            for peer in list(each.swarm.roster.members):
                self.learn_of(self.fleet.by_id[peer])
        revoked, online = self.swarm.revocations.revoked, {self, *self.neighbours}
        return [
            {"name": each.name, "peer_id": each.peer_id, "labels": list(each.labels)}
            | {"model": each.model and MODEL.name, "release": None, "online": each in online}
            | {"revoked": each.peer_id in revoked, "state": ""}
            for each in map(self.fleet.by_id.get, sorted(self.swarm.known_members() | revoked))
        ]

    # As a transport

    @asynccontextmanager
    async def open(self, peer, service):
        if peer not in self.swarm.roster.neighbours:
            raise Unreachable("it is not connected")
        near, far = Pipe.pair()
        other = self.fleet.by_id[peer]
        other._tasks.start_soon(other._answer, service, self.peer_id, far)
        try:
            yield near
        finally:
            near.close()

    async def _answer(self, service, peer, pipe):
        with suppress(Unreachable):
            await self.swarm.network.answer(service, peer, pipe)
        pipe.close()

    def latency_ms(self, peer):
        return None

    def hang_up(self, peer):
        self.swarm.roster.leave(peer)
        if (other := self.fleet.by_id[peer]).on:
            other.swarm.roster.leave(self.peer_id)
        self.fleet.redial.set()

    def hang_up_on_all(self, cause=""):
        for each in self.neighbours:
            self.hang_up(each.peer_id)
        self.fleet.redial.set()

    # As the exchange of files

    async def fetch(self, file, tenant, *, give_up_s=float("inf"), **_):
        with trio.move_on_after(give_up_s):
            while file.lacking:
                file.check_room()
                for other in () if self.fleet.stalled else self.fleet.side_of(self):
                    source = await other.finders[0](Open(file.id.hash), tenant, self.peer_id)
                    if source and file.lacking and not source.lacking:
                        for chunk in INDEX, 0:
                            file.write(chunk, source.read(chunk))
                        self.fleet.files_moved.set()
                if file.lacking:
                    await self.fleet.files_moved.wait()
        if file.lacking:
            raise Unreachable("no peer sends the file")

    async def held_by(self, peer, id, tenant):
        """So that no command waits for the hub to have its file."""
        return id.chunks

    # As the target of a rollout

    def check(self, layer):
        return Checked(frozenset(() if self.model else {"model.name"}), None)

    async def run_with(self, layer):
        await trio.lowlevel.checkpoint()
        if UNUSABLE in layer.settings:
            raise SettingError(f"{UNUSABLE} names no token.")
        self.layer = layer

    def specialists(self):
        return nullcontext(self.store if self.model else None)


class VirtualFleet:
    """Every device that is on meets the hub, or else all others on its side of a partition."""

    def __init__(self, folder, key, nursery):
        self.folder, self.key, self.nursery = folder, key, nursery
        self.key_file = folder / "swarm.key"
        self.key_file.write_text(key.hex())
        self.hub = Device(self, "hub", serves=False)
        self.by_id = {self.hub.peer_id: self.hub}
        self.cut_off = set()  # the far side of the partition
        self.stalled = False  # whether the links are too poor for files
        self.redial, self.files_moved = Wakeup(), Wakeup()
        self._asked = self._answered = None
        self._said = []
        nursery.start_soon(self._dial)

    def add(self, name, **traits):
        device = Device(self, name, **traits)
        self.by_id[device.peer_id] = device
        return device

    @property
    def running(self):
        return [each for each in self.by_id.values() if each.on]

    def side_of(self, device):
        return [each for each in self.running if (each in self.cut_off) == (device in self.cut_off)]

    def partition(self, cut_off):
        self.cut_off = set(cut_off)
        for device in self.running:
            for other in device.neighbours:
                if (device in self.cut_off) != (other in self.cut_off):
                    device.hang_up(other.peer_id)
        self.redial.set()

    async def _dial(self):
        while True:
            await self.redial.wait()
            await trio.sleep(REDIAL_S)
            for device in self.running:
                first = self.side_of(device)[0] if device.on else device
                if first not in (device, *device.neighbours):
                    await self._connect(device, first)
            self.files_moved.set()

    async def _connect(self, one, other):
        swarms, admitted = {one: one.swarm, other: other.swarm}, {}

        async def shake_hands(me, peer, pipe):
            swarm, frames = swarms[me], Frames(pipe, HELLO)
            introduce = partial(Introduction, me.envelope, protocols=swarm.network.protocols)
            with suppress(HandshakeRefused, BadPeer, Unreachable):
                theirs = await swarm._handshake.exchange(frames, peer.peer_id, introduce)
                admitted[me] = peer, theirs
                return
            pipe.close()

        near, far = Pipe.pair()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(shake_hands, one, other, near)
            await shake_hands(other, one, far)
        if len(admitted) == 2 and all(each.on and each.swarm is swarms[each] for each in swarms):
            for me, (peer, theirs) in admitted.items():
                me.swarm.roster.join(Neighbour(frozenset({"default"}), theirs), peer.announcement)
            for me, (peer, _) in admitted.items():
                me.swarm.network.welcome(peer.peer_id, 0)
                me.swarm.roster.save()

    async def command(self, device, function, *arguments, **options):
        """Run one of the operator's commands beside a device. Returns its error and its output.

        It is blocking code, so it has a thread. The clock stands still while that runs.
        """
        self._asked, self._answered, self._said = queue.SimpleQueue(), queue.SimpleQueue(), []

        def run():
            try:
                function(*arguments, **options, home=device.home.path)
            except Exception as error:
                self._asked.put(error)
            else:
                self._asked.put(None)

        threading.Thread(target=run, daemon=True).start()
        while isinstance(asked := self._asked.get(), tuple):
            name, given = asked
            try:
                self._answered.put(await device.controls[name](given))
            except GnusError as error:
                self._answered.put(error)
        if asked and not isinstance(asked, GnusError):
            raise asked
        return asked, "\n".join(self._said)

    def call(self, home, name, arguments=None, file=None, *_):
        given = json.loads(json.dumps(arguments or {}))
        if file:
            given["upload"] = Upload(0, _once(file.read()))
        self._asked.put((name, given))
        if isinstance(reply := self._answered.get(), GnusError):
            raise reply
        return json.loads(json.dumps(reply))

    def get(self, home, path):
        (device,) = (each for each in self.running if each.home == home)
        return {"devices": device.survey()} if "fleet" in path else {"swarm": {}}

    def sync(self, descriptor):
        path = Path(f"/proc/self/fd/{descriptor}").readlink()
        if any(each.full and path.is_relative_to(each.home.path) for each in self.by_id.values()):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


async def _once(data):
    yield data


def write_specialist(folder, name, version):
    path = folder / f"{name}-{version}"
    path.write_text(f"{name} {version}")
    return path


def _read_specialist(path):
    name, version = path.read_text().split()
    return Card(name, int(version), MODEL.fingerprint.hex()), None


@contextmanager
def stand_ins():
    """Yields a namespace, whose `fleet` the caller sets for each run."""
    now = SimpleNamespace(fleet=None, time=0.0)

    async def at_once(function, *arguments, **_):
        return function(*arguments)

    def load_model(*_, **__):
        (path := now.fleet.folder / "tiny.gguf").write_bytes(WEIGHTS)
        return SimpleNamespace(name="tiny", path=path, runtime=SimpleNamespace(close=int))

    def call(*arguments):
        return now.fleet.call(*arguments)

    def get(*arguments):
        return now.fleet.get(*arguments)

    editor, operator = "gnusnode.cli.manifest_editor", "gnusnode.cli.operator"
    replaced = {
        "trio.to_thread.run_sync": at_once,
        "trio._path.run_sync": at_once,
        "os.fsync": lambda descriptor: now.fleet.sync(descriptor),
        "typer.echo": lambda line: now.fleet._said.append(line),
        "gnusnode.teaching.specialists.store.read_specialist": _read_specialist,
        "gnusnode.inference.model.files.cache.entries": list,
        "gnusnode.node.admin.fleet.POLL_S": 1.0,
        f"{editor}.read_specialist": _read_specialist,
        f"{editor}.load_model": load_model,
        f"{editor}.progress_bars": nullcontext,
        f"{editor}.time": SimpleNamespace(time=lambda: now.time),
        f"{editor}.call": lambda home, name: {"specialists": []},
        f"{operator}.progress_bars": nullcontext,
        f"{operator}.call": call,
        f"{operator}.upload": call,
        f"{operator}.get": get,
        "gnusnode.cli.client.get": get,
    }
    with ExitStack() as stack:
        for name, stand_in in replaced.items():
            stack.enter_context(patch(name, stand_in))
        yield now
