"""The tenants that were erased, and that peers may not refill. No full disk or damage loses one."""

from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from gnusnode.base.home import READ_ONLY, VersionedJsonFile

_MARK = "forgotten-"


class ForgottenTenants:
    """`forgotten.json`, and an empty file for each tenant, which has no block to lack or lose."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._record = VersionedJsonFile(folder / "forgotten.json", dict[str, list[str]])
        if not READ_ONLY.get():
            with suppress(OSError):  # now, since a folder does take a block
                folder.mkdir(mode=0o700, exist_ok=True)
                for tenant in self.read():  # earlier releases made marks only on a full disk
                    self._mark(tenant).touch(0o600)

    def read(self) -> list[str]:
        marked = [unquote(path.name.removeprefix(_MARK)) for path in self._marks()]
        return sorted({*(self._record.read() or {}).get("tenants", []), *marked})

    def add(self, tenant: str) -> None:
        """Raises OSError."""
        written = self._write({*self.read(), tenant})
        try:
            self._mark(tenant).touch(0o600)
        except OSError:  # a name may be too long for a file
            if not written:
                raise

    def remove(self, tenant: str) -> None:
        """Raises OSError."""
        if tenant in (listed := self.read()) and not self._write(set(listed) - {tenant}):
            raise OSError(f"cannot write {self._record.path}")
        if self._mark(tenant) in self._marks():
            self._mark(tenant).unlink()

    def _write(self, tenants: set[str]) -> bool:
        return self._record.write({"tenants": sorted(tenants)})

    def _mark(self, tenant: str) -> Path:
        return self._folder / (_MARK + quote(tenant, safe=""))

    def _marks(self) -> list[Path]:
        return list(self._folder.glob(f"{_MARK}*"))
