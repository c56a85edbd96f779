"""A LoRA adapter on every linear layer of the base model, trained a batch at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray

from gnusnode.inference.drafters.heads.file_format import Tensors
from gnusnode.inference.model.llama.gguf_reader import GgufHeader
from gnusnode.inference.model.lora import LoraWeights
from gnusnode.teaching.adapter.base_model import BaseModel
from gnusnode.teaching.adapter.layers import ALPHA, RANK, AdaptedLinear
from gnusnode.teaching.dataset import Choice, TrainingSequence

_ROOT = -1

MAX_ROWS = 288  # of a pass that keeps its activations; a longer one computes them twice
_CHOICES_AT_ONCE = 128  # Each may take a whole row of logits.

# The softmax takes in only this many wrong tokens, the likeliest. The others have next to no
# gradient, and leaving them out spares the backward pass the whole output layer.
RIVALS = 64
_FEW = 2000  # With at most so many tokens allowed, gathering their rows beats the whole product.

MOMENTUM = 0.8
_ADAM_SIZE = 0.2  # the root mean square of a typical AdamW update, so that rates are comparable
_FLOOR = 1e-5  # of the largest eigenvalue: directions below it are noise, and are not scaled up


@dataclass
class Pack:
    """The input of one pass: sequences as a prefix tree, so what they share is computed once.

    A row is a token, and comes after its parent. There is no padding.
    """

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)  # whose positions are rows
    _rows: dict[tuple[int, int], int] = field(default_factory=dict)  # by parent and token

    def add(self, sequence: TrainingSequence) -> None:
        path = self._shared(sequence)
        for token in sequence.inputs[len(path) :]:
            self._rows[path[-1] if path else _ROOT, token] = len(self.tokens)
            self.positions.append(len(path))
            path.append(len(self.tokens))
            self.tokens.append(token)
        self.choices += [replace(each, position=path[each.position]) for each in sequence.choices]

    def growth(self, sequence: TrainingSequence) -> int:
        """The rows that `add` would add."""
        return len(sequence.inputs) - len(self._shared(sequence))

    def visible(self) -> NDArray[np.bool_]:
        """The attention mask: a row sees itself and its ancestors."""
        mask = np.eye(len(self.tokens), dtype=bool)
        for (parent, _), row in self._rows.items():
            if parent != _ROOT:
                mask[row] |= mask[parent]
        return mask

    def _shared(self, sequence: TrainingSequence) -> list[int]:
        path, row = [], _ROOT
        for token in sequence.inputs:
            if (row, token) not in self._rows:
                break
            row = self._rows[row, token]
            path.append(row)
        return path


def packs(sequences: Iterable[TrainingSequence], max_rows: int) -> Iterator[Pack]:
    """At most `max_rows` each, or that many beyond the sequence that opens it if that is longer."""
    pack, limit = Pack(), max_rows
    for sequence in sorted(sequences, key=lambda each: each.inputs):
        if pack.tokens and len(pack.tokens) + pack.growth(sequence) > limit:
            yield pack
            pack = Pack()
        if not pack.tokens:
            length = len(sequence.inputs)
            limit = max_rows if length <= max_rows else length + max_rows
        pack.add(sequence)
    yield pack


def adapter_bytes(model: GgufHeader) -> int:
    """The size of the weights in a specialist's file, which has two bytes for each."""
    shapes = (info.shape for name, info in model.tensors.items() if name.startswith("blk."))
    return 2 * RANK * sum(sum(shape) for shape in shapes if min(shape) > 1)


class Trainer:
    """The adapter and its optimiser."""

    def __init__(self, base: BaseModel, int8_gradients: bool = False) -> None:
        self._base, decoder = base, base.decoder
        self._layers = {
            name: base.layout.placements(f"model.{name}.weight")[0]
            for name, module in decoder.named_modules()
            if isinstance(module, torch.nn.Linear)
        }
        torch.manual_seed(0)
        for name in self._layers:
            decoder.set_submodule(name, AdaptedLinear(decoder.get_submodule(name), int8_gradients))
        decoder.activation_checkpointing_enable()
        decoder.disable_input_require_grads()
        self._weights = {name: w for name, w in decoder.named_parameters() if w.requires_grad}
        self._optimiser = Muon(self._weights)

    def step(self, batch: Sequence[TrainingSequence], rate: float) -> float:
        """Learn from one batch, and return its loss for each sequence."""
        loss = sum(self._add_gradients(pack) for pack in packs(batch, MAX_ROWS))
        torch.nn.utils.clip_grad_norm_(self._weights.values(), len(batch))
        self._optimiser.step(rate)
        return loss / len(batch)

    def hidden_states(self, pack: Pack) -> torch.Tensor:
        """For each row, what the output layer turns into logits."""
        decoder, device = self._base.decoder, self._base.output.device
        is_long = len(pack.tokens) > MAX_ROWS
        decoder.train(is_long)  # This only switches checkpointing on.
        # Whole score matrices are faster on a CPU, but grow with the square of the rows.
        decoder.set_attn_implementation("sdpa" if is_long else "eager")
        positions = torch.tensor(pack.positions, device=device)
        visible = torch.from_numpy(pack.visible()).to(device)[None, None]
        mask: object = self._additive(visible)
        if "sliding_attention" in (getattr(decoder.config, "layer_types", None) or ()):
            near = positions[:, None] - positions < decoder.config.sliding_window
            mask = {"full_attention": mask, "sliding_attention": self._additive(visible & near)}
        tokens = torch.tensor([pack.tokens], device=device)
        states = decoder(tokens, attention_mask=mask, position_ids=positions[None])
        hidden: torch.Tensor = states.last_hidden_state[0]
        return hidden * self._base.logit_scale

    def state(self) -> Tensors:
        return {name: tensor.numpy(force=True) for name, tensor in self._tensors().items()}

    @torch.no_grad()
    def restore(self, state: Tensors) -> None:
        for name, tensor in self._tensors().items():
            tensor.copy_(torch.tensor(state[name]))

    def adapter(self) -> LoraWeights:
        tensors = {}
        for layer, place in self._layers.items():
            a, b = (self._weights[f"{layer}.{side}"] for side in "ab")
            tensors[place.name] = a.numpy(force=True), place.take(b.numpy(force=True))
        return LoraWeights(self._base.layout.architecture.name, ALPHA, tensors)

    def _add_gradients(self, pack: Pack) -> float:
        hidden = self.hidden_states(pack)[[choice.position for choice in pack.choices]]
        cut, total = hidden.detach().requires_grad_(), 0.0
        for first in range(0, len(cut), _CHOICES_AT_ONCE):
            some = slice(first, first + _CHOICES_AT_ONCE)
            loss = choice_loss(cut[some], pack.choices[some], self._base.output)
            torch.autograd.backward(loss)
            total += loss.item()
        torch.autograd.backward(hidden, cut.grad)
        return total

    def _additive(self, visible: torch.Tensor) -> torch.Tensor:
        return torch.where(visible, 0, -torch.inf).to(self._base.output.dtype)

    def _tensors(self) -> dict[str, torch.Tensor]:
        momenta = self._optimiser.momenta
        return self._weights | {f"{name}.momentum": each for name, each in momenta.items()}


def choice_loss(
    hidden: torch.Tensor, choices: Sequence[Choice], output: torch.Tensor
) -> torch.Tensor:
    """Cross-entropy among the allowed tokens, summed. `hidden @ output.T` would be the logits."""
    tokens = _contenders(hidden, choices, output)
    logits = (output[tokens].float() @ hidden.float()[:, :, None])[..., 0]
    return -logits.masked_fill(tokens < 0, -torch.inf).log_softmax(dim=-1)[:, 0].sum()


@torch.no_grad()
def _contenders(
    hidden: torch.Tensor, choices: Sequence[Choice], output: torch.Tensor
) -> torch.Tensor:
    """For each choice, the right token and then its rivals, padded with -1."""
    wrong = [_wrong_tokens(choice, len(output)).to(output.device) for choice in choices]
    wide = [row for row, tokens in enumerate(wrong) if len(tokens) > _FEW]
    all_logits = dict(zip(wide, hidden[wide] @ output.T, strict=True))
    contenders = torch.full((len(choices), 1 + RIVALS), -1, device=output.device)
    for row, (choice, tokens) in enumerate(zip(choices, wrong, strict=True)):
        logits = all_logits[row][tokens] if row in all_logits else output[tokens] @ hidden[row]
        rivals = tokens[logits.topk(min(RIVALS, len(tokens))).indices]
        contenders[row, 0], contenders[row, 1 : 1 + len(rivals)] = choice.token, rivals
    return contenders


def _wrong_tokens(choice: Choice, vocab_size: int) -> torch.Tensor:
    allowed = choice.allowed(vocab_size)
    allowed[choice.token] = False
    return torch.from_numpy(np.flatnonzero(allowed))


class Muon:
    """Nesterov momentum, with each matrix's update made orthogonal.

    torch's own Muon iterates in bfloat16, which most CPUs emulate slowly. One side of a LoRA matrix
    is only the rank, so an exact decomposition in float32 costs little.
    """

    def __init__(self, weights: Mapping[str, torch.Tensor]) -> None:
        self.momenta = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        self._weights = weights

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Apply the gradients, and clear them."""
        for name, weight in self._weights.items():
            assert weight.grad is not None
            momentum = self.momenta[name].lerp_(weight.grad, 1 - MOMENTUM)
            direction = orthogonal(weight.grad.lerp(momentum, MOMENTUM))
            weight.sub_(direction, alpha=rate * _ADAM_SIZE * max(weight.shape) ** 0.5)
            weight.grad = None


def orthogonal(matrix: torch.Tensor) -> torch.Tensor:
    """The matrix with its singular values set to 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonal(matrix.T).T
    # On the CPU, since a GPU gains nothing on so small a matrix, and Apple's cannot do it.
    values, vectors = torch.linalg.eigh((matrix @ matrix.T).cpu())
    scales = (values.clamp(min=0) + _FLOOR * values[-1] + 1e-30).rsqrt()
    whitening: torch.Tensor = (vectors * scales) @ vectors.T
    return whitening.to(matrix.device) @ matrix
