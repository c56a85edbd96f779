"""The operator's side of the fleet: it signs, and hands the result to a node."""

import os
import time
from collections.abc import Collection, Sequence
from functools import cached_property
from io import BytesIO
from pathlib import Path

import msgspec

from gnusnode.base.constants import MB, Json
from gnusnode.base.errors import GnusError, SettingError, StorageError, explained
from gnusnode.base.home import Home
from gnusnode.base.tenants import read_key
from gnusnode.cli.client import call, fleet_now, get, upload
from gnusnode.cli.progress import progress_bars
from gnusnode.fleet.manifest import changes
from gnusnode.fleet.manifest.document import MODEL, Authority, Entry, Manifest
from gnusnode.inference.model.progress import unreported
from gnusnode.swarm.files.chunked_file import INDEX, MAX_FILE_BYTES, ChunkedFile, FileId
from gnusnode.swarm.membership.revocation import issue
from gnusnode.swarm.protocol.identity import Identity
from gnusnode.swarm.protocol.wire import Envelope, sign

UNCONFIRMED = (
    "The change is signed, but no other device has saved it: none answers, or a disk is full. Keep "
    "the node running until `gnusnode fleet status` shows that others have it."
)


class FleetView:
    """The fleet, as the home's node knew it a moment ago."""

    def __init__(self, home: Home, *, to_change: bool = False) -> None:
        self.home = home
        if "swarm" not in get(home, "/gnus/v1/status"):
            raise GnusError("This node is in no swarm. Start it with --listen or --bootstrap.")
        if not call(home, "swarm/roster")["operator"]:
            raise GnusError(
                "This swarm has no key, and so no operator. `gnusnode swarm init` makes both."
            )
        self._described = described = call(home, "fleet/describe", {"to_change": to_change})
        self.peer_id: str = described["peer_id"]
        self.seeks_others: bool = described["seeks_others"]
        self.authority = msgspec.convert(described["authority"], Authority)
        self._envelopes = msgspec.convert(described["heads"], list[Envelope])
        self.heads = [self.authority.open(each).manifest for each in self._envelopes]
        self.manifest = changes.merged(self.heads) if self.heads else None

    @property
    def entries(self) -> Sequence[Entry]:
        return self.manifest.entries if self.manifest else ()

    @cached_property
    def devices(self) -> list[Json]:
        """As `fleet status` lists them. Asking tells the node of members that it has not met."""
        return list(fleet_now(self.home)["devices"])

    @cached_property
    def roster(self) -> Json:
        """Read `devices` first."""
        return call(self.home, "swarm/roster")

    def handover(self, wait_s: float = 0) -> str:
        """Whether this node may be turned off, as far as the manifest's files go."""
        reply = call(self.home, "fleet/handover", {"wait_s": wait_s})
        if reply["hub"] is None:
            return "Keep this node running until other devices have the files."
        if reply["share"] == 1:
            return f"{reply['hub']} has this node's files, so this node may be turned off."
        return (
            f"Keep this node running: {reply['hub']} has {int(100 * reply['share'])}% of the "
            "files. `gnusnode fleet history` says when it has all."
        )

    def tag(self, tenant: str) -> bytes:
        if tenant not in (tags := self._described["tenants"]):
            raise SettingError(
                f"This node shares no tenant {tenant!r}: only one with a key_file, or a public "
                f"one, can travel. It shares: {', '.join(tags)}."
            )
        return bytes.fromhex(tags[tenant])


class Operator(FleetView):
    """A view of the fleet, with the key that changes it."""

    def __init__(self, home: Home, key_file: Path | None, *, to_change: bool = False) -> None:
        super().__init__(home, to_change=to_change)
        if key_file is None:
            key_file = home.path / "swarm.operator.key"
            if not os.path.isfile(key_file):  # noqa: PTH113 - the home may be closed to us
                raise SettingError("Give --operator-key FILE, the key from `gnusnode swarm init`.")
        self.identity = Identity(read_key(key_file))
        if not self.authority.operators.may_sign(self.identity.public_key):
            raise SettingError(
                f"{key_file} is not this swarm's operator key, or has been replaced. Name the "
                "right one with --operator-key FILE. `gnusnode swarm init` made the first."
            )

    def upload(self, path: Path) -> FileId:
        """Give the node a file to pass on. It may find the same file in its cache of models."""
        with explained(f"Cannot read {path}"):
            if (size := path.stat().st_size) > MAX_FILE_BYTES:
                raise SettingError(
                    f"{path} has {size // MB:,} MB, and a fleet's file at most "
                    f"{MAX_FILE_BYTES // MB:,}."
                )
            file = ChunkedFile.of(path)
        about = {"file": msgspec.to_builtins(file.id)}
        index = BytesIO(file.read(INDEX) or b"")
        if not upload(self.home, "fleet/upload", about | {"first": INDEX}, index)["whole"]:
            with progress_bars() as progress, path.open("rb") as whole:
                shown = progress if size > 20 * MB else unreported
                reply = upload(self.home, "fleet/upload", about | {"first": 0}, whole, (), shown)
            if not reply["whole"]:
                raise StorageError(f"{path} changed while it was read. Run the command again.")
        return file.id

    def submit(self, manifest: Manifest) -> Json:
        envelope = sign(self.identity, self.authority.domain(), manifest, manifest.number)
        sent = msgspec.to_builtins({"manifest": envelope, "after": self._envelopes})
        reply = call(self.home, "fleet/submit", sent)
        if not reply["confirmed"]:
            raise GnusError(UNCONFIRMED)
        if manifest.change.id in reply["lost"]:
            raise GnusError("Another change of the same key came later. See `fleet history`.")
        self._envelopes = [envelope]
        return reply

    def revoke(self, kept: Collection[str], revoked: Collection[str]) -> None:
        lasting, epoch = self.authority.operators.lasting, self.roster["epoch"] + 1
        self._change_keys(revocation=issue(self.identity, lasting, epoch, kept, revoked))

    def appoint(self, keys: Collection[bytes]) -> None:
        """From now on, only these keys can sign."""
        if not self.heads:  # so that there is one to undo what a replaced key goes on signing
            self.submit(changes.amend([], [Entry(MODEL)], "nothing yet", time.time()))
        operators = self.authority.operators
        link = operators.appoint(self.identity, keys, self._in_force)
        self._change_keys(appointments=(*operators.chain, link))

    @property
    def _in_force(self) -> list[Envelope]:
        return [*self._envelopes, *msgspec.convert(self.roster["decrees"], list[Envelope])]

    def _change_keys(self, **signed: Envelope | tuple[Envelope, ...]) -> None:
        sent = msgspec.to_builtins({**signed, "after": self._in_force})
        if not call(self.home, "fleet/keys", sent)["confirmed"]:
            raise GnusError(UNCONFIRMED)
