"""The tenants that were erased, and that peers may not refill. A full disk cannot lose the list."""

from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from gnusnode.home import READ_ONLY, VersionedJsonFile

_MARK = "forgotten-"


class ForgottenTenants:
    """`forgotten.json`; and where that had no room, an empty file, which takes no block."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._record = VersionedJsonFile(folder / "forgotten.json", version=1)
        if not READ_ONLY.get():
            with suppress(OSError):  # now, since a folder does take a block
                folder.mkdir(mode=0o700, exist_ok=True)

    def read(self) -> list[str]:
        marked = [unquote(path.name.removeprefix(_MARK)) for path in self._marks()]
        return sorted({*(self._record.read() or {}).get("tenants", []), *marked})

    def add(self, tenant: str) -> None:
        """Raises OSError."""
        if not self._write({*self.read(), tenant}):
            (self._folder / (_MARK + quote(tenant, safe=""))).touch(0o600)

    def remove(self, tenant: str) -> None:
        """Raises OSError."""
        if tenant in (listed := self.read()) and not self._write(set(listed) - {tenant}):
            raise OSError(f"cannot write {self._record.path}")

    def _write(self, tenants: set[str]) -> bool:
        if written := self._record.write({"tenants": sorted(tenants)}):
            for path in self._marks():
                path.unlink()
        return written

    def _marks(self) -> list[Path]:
        return list(self._folder.glob(f"{_MARK}*"))
