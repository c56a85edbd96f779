"""Which examples are held back from training, to test on.

A hash of its conversation decides for each example, against a threshold that only falls as a file
grows. So whatever was trained on once is never held back later, in whatever order the lines come.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence

from gnusnode.teaching.examples.example import Example, text_of

SHARE = 0.1
SMALL_SHARE = 0.2  # of a small file, until that makes `ENOUGH`
FEWEST, ENOUGH, MOST = 4, 20, 500  # conversations
# An opening that goes on in more ways than this is a greeting or a worked example in the prompt.
MAX_BRANCHES = 5

Conversation = tuple[str, ...]


def split(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """Those to train on, and those held back. Repeats and turns of one request stay together."""
    conversations = _conversations(examples)
    places = {each: _place(each) for each in conversations if each is not None}
    count = len(places)
    share = min(SMALL_SHARE, max(SHARE, ENOUGH / max(count, 1)))
    below = sum(place < share for place in places.values())
    size = min(max(below, min(FEWEST, (count + 1) // 4)), MOST, count // 2)
    held = set(sorted(places, key=places.__getitem__)[:size])
    pairs = list(zip(examples, conversations, strict=True))
    return [e for e, c in pairs if c not in held], [e for e, c in pairs if c in held]


def _conversations(examples: Sequence[Example]) -> list[Conversation | None]:
    """Each one's opening, up to the first message that is its own. None for a mere greeting."""
    paths = [_path(example) for example in examples]
    branches: dict[Conversation, set[str]] = defaultdict(set)
    continued = set()
    for path in paths:
        for length in range(1, len(path)):
            branches[path[:length]].add(path[length])
        continued |= {path[:length] for length in range(1, len(path) - 1)}

    def opening(path: Conversation) -> Conversation | None:
        shared = (at for at in range(1, len(path)) if len(branches[path[:at]]) > MAX_BRANCHES)
        if (length := max(shared, default=0) + 1) < len(path):
            return path[:length]
        return None if path[:-1] in continued else path

    return [opening(path) for path in paths]


def _path(example: Example) -> Conversation:
    """The user's messages, then the instructions, which count only where those are all alike."""
    said: list[str] = []
    instructions = ""
    for message in example.request["messages"]:
        text = _hashed_text(text_of(message.get("content")))
        if message.get("role") == "user":
            said.append(text)
        elif message.get("role") in ("system", "developer"):
            instructions += text
    return (*said, instructions)


def _hashed_text(text: str) -> str:
    """This must never change: what a specialist was trained on would then be held back."""
    return " ".join(text.lower().split()).strip(" .,!?'\"").removeprefix("the ")


def _place(conversation: Conversation) -> float:
    """From 0 to 1, evenly."""
    digest = hashlib.blake2b(json.dumps(conversation).encode(), digest_size=6).digest()
    return int.from_bytes(digest) / 2**48
