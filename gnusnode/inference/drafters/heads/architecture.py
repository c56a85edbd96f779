"""The two kinds of head, written once: training runs them on torch, and serving on numpy. The
kernels have a faster copy of the causal one, in `head.c`.

Both read the model's latest hidden state and the *cue*, which is the few tokens before the one to
guess. Both end in one softmax over a shortlist of common tokens, the positions of the recent
text, and "something else". So the output layer is small, and yet a rare name can be copied.

A position is scored by its token and by its *clues*: features such as its distance, and how well
the tokens before it match the cue.

A token is represented by its `rank` principal components in the model's own output layer.
Arrays may have any leading dimensions. Then come N guesses, which share one text of W tokens.
"""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Protocol

import numpy as np
from msgspec import Meta

Array = Any  # numpy's or torch's

CUE = 6  # tokens
WINDOW = 320  # tokens of text to copy from
AGES = 6  # a hidden state this many tokens old is treated as any older one
BEST = 6  # tokens that a guess gives
HOLES = 6  # free choices in a denoiser's block

MAX_RANK = 512
MAX_WIDTH = 768
MAX_SHORTLIST = 8192

_KEY = 64  # components by which a position is looked up
_FILL = 32  # components that a hole shows its neighbours

# A position's clues begin with how the tokens before it match the cue: whether the last 1, 2...
# all match, and whether the 2nd, 3rd and 4th do, whatever lies between.
_MATCHES = np.vstack([np.tri(CUE), np.eye(CUE)[1:4]]).astype(np.float32)
_ALL_BUT_ONE = _MATCHES.sum(axis=1, keepdims=True) - 1
CLUES = len(_MATCHES) + 5
_NEIGHBOURS = np.add.outer(np.arange(HOLES), np.arange(2 * HOLES - 1))


@dataclass(frozen=True)
class HeadShape:
    """A head's dimensions. Their bounds also cap the time that a peer's head takes for a guess."""

    hidden: Annotated[int, Meta(ge=_KEY, le=8192)]  # the model's
    rank: Annotated[int, Meta(ge=_KEY, le=MAX_RANK, multiple_of=64)]
    width: Annotated[int, Meta(ge=64, le=MAX_WIDTH, multiple_of=64)]
    shortlist: Annotated[int, Meta(ge=1, le=MAX_SHORTLIST)]


class Weights(Protocol):
    """A head's tensors and the operations on them, which training and serving each implement."""

    @property
    def xp(self) -> Any:
        """The array library."""

    def __getitem__(self, name: str) -> Array: ...

    def apply(self, name: str, x: Array) -> Array:
        """Multiply each vector by a matrix. `words` is the shortlist's vectors."""

    def dropout(self, x: Array) -> Array:
        """The identity, except in training."""


class CopyWindow(NamedTuple):
    """The recent text, from which a head may copy a token."""

    vectors: Array  # [CUE + W, rank]; the first few only stand before others
    clues: Array  # [N, CLUES, W]
    mask: Array  # [N, W], added to the scores: 0 where a guess may attend, else very negative


def matrices(shape: HeadShape, denoiser: bool) -> dict[str, tuple[int, ...]]:
    """The tensors that `Weights.apply` takes, as [out, in]."""
    width, query = shape.width, _KEY + CLUES
    return {
        "state": (width, shape.hidden),
        "cue": (width, shape.rank + 3 * _KEY),
        "first.up": (2 * width, width),
        "first.down": (width, width),
        "glance.query": (_KEY + query, width),
        "glance.value": (width, shape.rank),
        "second.up": (2 * width, width),
        "second.down": (width, width),
        "answer": (shape.rank + query + 1, width),
    } | ({"fills": (width, (2 * HOLES - 1) * _FILL)} if denoiser else {})


def tables(shape: HeadShape, denoiser: bool) -> dict[str, tuple[int, ...]]:
    """The other trained tensors."""
    return {
        "age.gain": (AGES, shape.width),
        "age.bias": (AGES, shape.width),
        "glance.clues": (CLUES,),
        "answer.clues": (CLUES,),
        "answer.bias": (shape.shortlist,),
    } | ({"hole.bias": (HOLES, shape.width)} if denoiser else {})


def find_clues(tokens: Array, cues: Array, distance: Array, answered: Array) -> Array:
    """The features of each position, other than its token.

    `tokens` [CUE + W] is the text, and `cues` [N, CUE] runs backwards. `distance` [N, W] counts
    back from each guess, and `answered` [N, W] tells the answer from the prompt.
    """
    behind = np.stack([tokens[..., CUE - back : -back] for back in range(1, CUE + 1)], axis=-2)
    equal = (behind[..., None, :, :] == cues[..., None]).astype(np.float32)
    matches = np.maximum(_MATCHES @ equal - _ALL_BUT_ONE, 0)
    place = np.ones_like(distance), np.log(distance) / 3, 1 / distance, 32 / (32 + distance)
    return np.concatenate([matches, np.stack([*place, answered], axis=-2)], axis=-2)


def absorb(w: Weights, hidden: Array) -> Array:
    """Normalise and project the model's hidden state, once for all the guesses of a draft."""
    return w.apply("state", w.dropout((hidden - w["hidden.mean"]) * w["hidden.scale"]))


def predict(w: Weights, state: Array, age: Array, cues: Array, text: CopyWindow) -> Array:
    """The causal head's logits for the token after each cue, whose vectors run backwards."""
    return _logits(w, _layers(w, _embed(w, state, age, cues), text), text)


def denoise(
    w: Weights, state: Array, age: Array, cues: Array, fills: Array, text: CopyWindow
) -> Array:
    """Logits for every hole of some blocks at once. A masked fill or an unknown cue is zero.

    A hole sees the fills on both sides of it. It never sees another's cue, which would show it
    its own last guess.
    """
    blocks = fills[..., :_FILL].reshape(-1, HOLES, _FILL)
    margin = w.xp.zeros_like(blocks[:, 1:])
    around = w.xp.concatenate([margin, blocks, margin], axis=1)[:, _NEIGHBOURS]
    placed = w.apply("fills", around.reshape(len(blocks), HOLES, -1)) + w["hole.bias"]
    x = _embed(w, state, age, cues)
    return _logits(w, _layers(w, x + placed.reshape(x.shape), text), text)


def _embed(w: Weights, state: Array, age: Array, cues: Array) -> Array:
    earlier = cues[..., 1:4, :_KEY].reshape(*cues.shape[:-2], -1)
    cue = w.apply("cue", w.dropout(w.xp.concatenate([cues[..., 0, :], earlier], axis=-1)))
    return state * w["age.gain"][age] + w["age.bias"][age] + cue


def _layers(w: Weights, x: Array, text: CopyWindow) -> Array:
    x = x + _feed_forward(w, "first", x)
    x = x + _attend(w, x, text)
    return x + _feed_forward(w, "second", x)


def _feed_forward(w: Weights, name: str, x: Array) -> Array:
    both = w.apply(f"{name}.up", _normalise(w, x))
    gate, value = both[..., : x.shape[-1]], both[..., x.shape[-1] :]
    return w.apply(f"{name}.down", w.dropout(gate * (1 + w.xp.tanh(gate)) * value))


def _attend(w: Weights, x: Array, text: CopyWindow) -> Array:
    """One head of attention over the text."""
    query = w.apply("glance.query", _normalise(w, x))
    scores = _position_scores(query, w["glance.clues"], text)
    attention = w.xp.exp(scores - w.xp.amax(scores, axis=-1, keepdims=True))
    seen = attention @ text.vectors[..., CUE:, :] / attention.sum(axis=-1, keepdims=True)
    return w.apply("glance.value", seen)


def _logits(w: Weights, x: Array, text: CopyWindow) -> Array:
    """Logits for the shortlist, then each position, then "something else"."""
    out = w.apply("answer", _normalise(w, x))
    rank = text.vectors.shape[-1]
    listed = w.apply("words", out[..., :rank] / 8) + w["answer.bias"]
    copied = _position_scores(out[..., :-1], w["answer.clues"], text)
    return w.xp.concatenate([listed, copied, out[..., -1:]], axis=-1)


def _position_scores(query: Array, clue_bias: Array, text: CopyWindow) -> Array:
    """Score each position by its token, the token before it, and its clues."""
    size = query.shape[-1] - _KEY - CLUES
    columns = text.vectors.swapaxes(-1, -2)
    own = (query[..., :size] @ columns[..., :size, :])[..., CUE:]
    before = (query[..., size:-CLUES] @ columns[..., :_KEY, :])[..., CUE - 1 : -1]
    clues = ((query[..., None, -CLUES:] + clue_bias) @ text.clues)[..., 0, :]
    return (own + before) / 8 + clues + text.mask


def _normalise(w: Weights, x: Array) -> Array:
    return x / w.xp.sqrt((x * x).sum(axis=-1, keepdims=True) / x.shape[-1] + 1e-6)
