"""Cross-entropy at an answer's choices, among the tokens that the grammar allows."""

from collections.abc import Sequence

import numpy as np
import torch

from gnusnode.train.specialist.sequences import Choice

# The softmax takes in only this many wrong tokens, the likeliest. The others have next to no
# gradient, and leaving them out spares the backward pass the whole output layer.
RIVALS = 64
_FEW = 2000  # With at most so many tokens allowed, gathering their rows beats the whole product.


def choice_loss(
    hidden: torch.Tensor, choices: Sequence[Choice], output: torch.Tensor
) -> torch.Tensor:
    """The sum over the choices. `hidden @ output.T` would be their logits."""
    tokens = _contenders(hidden, choices, output)
    logits = (output[tokens] @ hidden[:, :, None])[..., 0].masked_fill(tokens < 0, -torch.inf)
    return -logits.log_softmax(dim=-1)[:, 0].sum()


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
