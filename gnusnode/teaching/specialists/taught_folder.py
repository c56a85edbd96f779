"""What a specialist was taught from, if that was in this home.

NAME.taught/ has the examples of its latest versions, each under the hash of the version's file,
and the other parts once.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gnusnode.base.home import delete_file, make_folder, write_output
from gnusnode.teaching.specialists.card import KEPT_VERSIONS, hash_of

Part = Literal["examples", "features", "dropped"]

_EXAMPLES = ".jsonl.gz"


@dataclass(frozen=True)
class TaughtFolder:
    """Of one specialist. Its methods block."""

    served: Path
    previous: Path
    is_refused: bool  # the served file, as after damage or a change of model

    def file(self, part: Part, hash: str | None = None) -> Path:
        """Examples belong to the version with that hash, or else to the served one."""
        if part != "examples":
            return self._path / part
        path = self._examples(hash or hash_of(self.served))
        if hash or path.exists() or not self.is_refused:
            return path
        # Damage has changed the file's hash, so its examples are those of no other version.
        others = self._of_previous()
        return next((each for each in self._latest_first() if each != others), path)

    def keep(self, part: Part, hash: str, chunks: Iterable[bytes]) -> None:
        """Of other versions' examples, the previous one's and the last that were used stay."""
        make_folder(self._path)
        write_output(self.file(part, hash), chunks)
        needed = self._examples(hash), self._of_previous()
        for other in self._latest_first()[KEPT_VERSIONS:]:
            if other not in needed:
                delete_file(other)

    def erase(self) -> None:
        for path in self._path.glob("*"):
            delete_file(path)
        with suppress(OSError):
            self._path.rmdir()

    @property
    def _path(self) -> Path:
        return self.served.with_suffix(".taught")

    def _examples(self, hash: str) -> Path:
        return self._path / f"{hash}{_EXAMPLES}"

    def _of_previous(self) -> Path | None:
        return self._examples(hash_of(self.previous)) if self.previous.exists() else None

    def _latest_first(self) -> list[Path]:
        found = self._path.glob(f"*{_EXAMPLES}")
        return sorted(found, key=lambda each: each.stat().st_mtime, reverse=True)
