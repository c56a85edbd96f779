"""What each syntax of arguments provides: a grammar, a writer, and a reader that gives JSON."""

from abc import ABC, abstractmethod

from gnusnode.chat.prompt.rules import Rules
from gnusnode.constants import Json
from gnusnode.schemas.shapes import Value


class ArgumentReader(ABC):
    """Turns one call's arguments into JSON as they arrive. The grammar has checked them."""

    closed = False

    @abstractmethod
    def read(self, text: str) -> tuple[str, int]:
        """More of the JSON, and how much of the text it took. The rest must be offered again."""


class ArgumentSyntax(ABC):
    """A way to write arguments. It covers their closing bracket or tag, so a reader can end."""

    name: str
    markers: tuple[str, ...] = ()  # texts of its own that may be control tokens

    @abstractmethod
    def rule(self, schema: Value, rules: Rules) -> str: ...

    @abstractmethod
    def write(self, arguments: Json) -> str: ...

    @abstractmethod
    def reader(self, schema: Value) -> ArgumentReader: ...
