"""Fitting the token model: a softmax regression over each free choice's candidates."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from gnusnode.inference.model.tokenizer import Tokenizer
from gnusnode.inference.output_head.arithmetic import Array
from gnusnode.inference.output_head.tokens import FLAGS, TokenModel, columns_of, flags_of
from gnusnode.teaching.output_head.features import ExampleFeatures
from gnusnode.teaching.output_head.regression import CONSTANT, DesignMatrix, minimise

MAX_COMMON = 128
_LEAST_USES = 3  # of a token that gets weights of its own
_GAIN_STEP = 0.1  # Logits are large beside the scaled states, so their weight moves more slowly.
_STEPS = 30


def fit_tokens(
    examples: Sequence[ExampleFeatures], importance: Array, tokenizer: Tokenizer
) -> TokenModel:
    choices = [choice for example in examples for choice in example.choices]
    if not choices:
        return TokenModel.untaught()
    uses = Counter(choice.token for choice in choices).most_common(MAX_COMMON)
    common = np.array(sorted(token for token, count in uses if count >= _LEAST_USES), np.int32)
    width = len(common) + 1 + FLAGS

    # The candidates of all choices, end to end.
    candidates, flag_parts = [], []
    for example in examples:
        request = example.conversation.text.encode()
        for choice in example.choices:
            candidates.append(choice.candidates.widened(np.append(common, choice.token)))
            previous = b"" if choice.previous is None else tokenizer.piece(choice.previous)
            pieces = map(tokenizer.piece, candidates[-1].tokens.tolist())
            flag_parts.append(flags_of(pieces, previous, request))
    sizes = np.array([len(each.tokens) for each in candidates])
    starts, flags = np.cumsum(sizes) - sizes, np.concatenate(flag_parts, axis=1)
    tokens = np.concatenate([each.tokens for each in candidates])
    logits = np.concatenate([each.logits for each in candidates])
    right = np.flatnonzero(tokens == np.repeat([choice.token for choice in choices], sizes))
    cells = np.repeat(np.arange(len(choices)) * width, sizes) + columns_of(tokens, common)
    weight = np.repeat(importance, [len(example.choices) for example in examples])
    del candidates, flag_parts, tokens
    states = DesignMatrix({"state": [each.state for each in choices]}, {"state": 1, CONSTANT: 0.3})

    def objective(gain: Array, weights: Array) -> tuple[float, list[Array]]:
        terms = states.matrix @ weights
        scores = (1 + _GAIN_STEP * gain) * logits + terms.ravel()[cells]
        for flag, term in zip(flags, terms[:, -FLAGS:].T, strict=True):
            scores += flag * np.repeat(term, sizes)
        scores -= np.repeat(np.maximum.reduceat(scores, starts), sizes)
        errors = np.exp(np.maximum(scores, -40))
        totals = np.add.reduceat(errors, starts)
        errors *= np.repeat(weight / totals, sizes)
        errors[right] -= weight
        by_term = np.bincount(cells, errors, terms.size).reshape(terms.shape).astype(np.float32)
        by_term[:, len(common)] = 0  # The column of all other tokens stays 0.
        by_term[:, -FLAGS:] = np.transpose([np.add.reduceat(f * errors, starts) for f in flags])
        loss = float(weight @ (np.log(totals) - scores[right]))
        return loss, [np.array([_GAIN_STEP * (errors @ logits)]), states.matrix.T @ by_term]

    gain, weights = minimise(objective, [(1,), (states.matrix.shape[1], width)], _STEPS)
    return TokenModel(1 + _GAIN_STEP * float(gain[0]), common, states.linear_map(weights))
