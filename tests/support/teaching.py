"""Training sequences that need no tokenizer."""

from gnusnode.teaching.dataset import Choice, TrainingSequence


def sequence(prompt, answer):
    """Every token of the answer is a free choice."""
    choices = (Choice(at, token, None) for at, token in enumerate(answer, len(prompt) - 1))
    return TrainingSequence(tuple(prompt), tuple(answer), tuple(choices))
