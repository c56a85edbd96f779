"""A LoRA adapter on every linear layer of the base model, trained a batch at a time."""

from collections.abc import Sequence

import peft
import torch

from gnusnode.drafters.heads.file_format import Tensors
from gnusnode.model.llama.gguf_reader import GgufHeader
from gnusnode.model.lora import LoraWeights
from gnusnode.train.specialist.base_model import BaseModel
from gnusnode.train.specialist.loss import choice_loss
from gnusnode.train.specialist.muon import Muon
from gnusnode.train.specialist.packing import Pack, packs
from gnusnode.train.specialist.sequences import TrainingSequence

RANK = 16
ALPHA = 32
MAX_ROWS = 288  # of a pass that keeps its activations; a longer one computes them twice
_CHOICES_AT_ONCE = 128  # Each may take a whole row of logits.


def adapter_bytes(model: GgufHeader) -> int:
    """The size of the weights in a specialist's file, which has two bytes for each."""
    shapes = (info.shape for name, info in model.tensors.items() if name.startswith("blk."))
    return 2 * RANK * sum(sum(shape) for shape in shapes if min(shape) > 1)


class Trainer:
    """The adapter and its optimiser."""

    def __init__(self, base: BaseModel) -> None:
        self._base, decoder = base, base.decoder
        self._layers = {
            name: base.layout.placements(f"model.{name}.weight")[0]
            for name, module in decoder.named_modules()
            if isinstance(module, torch.nn.Linear)
        }
        torch.manual_seed(0)
        config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=list(self._layers))
        peft.inject_adapter_in_model(config, decoder)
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
        decoder.train(len(pack.tokens) > MAX_ROWS)  # This only switches checkpointing on.
        positions = torch.tensor(pack.positions, device=device)
        visible = torch.from_numpy(pack.visible()).to(device)[None, None]
        mask: object = visible
        if "sliding_attention" in (getattr(decoder.config, "layer_types", None) or ()):
            near = positions[:, None] - positions < decoder.config.sliding_window
            mask = {"full_attention": visible, "sliding_attention": visible & near}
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
            a, b = (self._weights[f"{layer}.lora_{side}.default.weight"] for side in "AB")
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

    def _tensors(self) -> dict[str, torch.Tensor]:
        momenta = self._optimiser.momenta
        return self._weights | {f"{name}.momentum": each for name, each in momenta.items()}
