"""Examples' features in a zip file, so that the model reads each example once."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from gnusnode.base.errors import explained
from gnusnode.teaching.examples.example import Example
from gnusnode.teaching.output_head.features import ExampleFeatures


class FeatureCache(ExitStack):
    """A new file, which takes what it can from an earlier one. It is whole once it is closed."""

    def __init__(self, path: Path, earlier: Path | None, depends_on: str) -> None:
        """`depends_on` names all that an example's features depend on, besides the example."""
        super().__init__()
        self.path, self._depends_on = path, depends_on
        self.enter_context(explained(f"Cannot write {path}"))
        self._file = self.enter_context(ZipFile(path, "w"))
        self._names: set[str] = set()
        self._earlier = None
        with suppress(BadZipFile, OSError):  # What is damaged is computed again.
            self._earlier = self.enter_context(ZipFile(earlier)) if earlier else None

    def __contains__(self, example: Example) -> bool:
        return self._name(example) in self._names

    def reuse(self, example: Example) -> bool:
        """Whether it now has the example's features."""
        if self._earlier and example not in self:
            with suppress(KeyError, BadZipFile, OSError):
                self.add(example, self._earlier.read(self._name(example)))
        return example in self

    def add(self, example: Example, features: bytes) -> None:
        self._file.writestr(self._name(example), features)
        self._names.add(self._name(example))

    def of(self, examples: Iterable[Example]) -> Iterator[ExampleFeatures]:
        """Of those that it has, each read as it is asked for."""
        for name in map(self._name, examples):
            if name in self._names:
                yield ExampleFeatures.from_bytes(self._file.read(name))

    def _name(self, example: Example) -> str:
        text = json.dumps([self._depends_on, example.request, example.answer])
        return hashlib.sha256(text.encode()).hexdigest()[:32]
