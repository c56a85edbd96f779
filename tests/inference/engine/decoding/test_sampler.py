import numpy as np
import pytest

from gnusnode.inference.engine.decoding.sampler import Sampler, gumbel
from gnusnode.inference.engine.request import SamplingParams

# Spread over several blocks of the vocabulary.
CHANCES = {3: 0.4, 255: 0.25, 256: 0.2, 700: 0.1, 999: 0.05}


def logits():
    values = np.full(1000, -60, np.float32)
    values[list(CHANCES)] = np.log(list(CHANCES.values()))
    return values


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, 5),
        ({"temperature": 0.5}, 5),
        ({"temperature": 2}, 5),
        ({"top_k": 2}, 2),
        ({"top_k": 40, "temperature": 0.5}, 5),
        ({"top_p": 0.8}, 3),
        ({"min_p": 0.2}, 4),
        ({"top_k": 3, "top_p": 0.7}, 2),
    ],
)
def test_draws_follow_the_distribution(settings, kept):
    settings = {"temperature": 1} | settings
    draws, values = 4000, logits()
    tokens = [
        Sampler(SamplingParams(seed=seed, **settings), None).choose(values, [], None).token
        for seed in range(draws)
    ]
    expected = np.array(list(CHANCES.values())[:kept]) ** (1 / settings["temperature"])
    expected *= draws / expected.sum()
    seen = np.array([tokens.count(token) for token in list(CHANCES)[:kept]])
    assert seen.sum() == draws
    assert ((seen - expected) ** 2 / expected).sum() < 18.5  # chi-squared: p = 0.001 at 4 degrees


def test_neighbouring_tokens_and_positions_have_independent_gumbel_noise():
    noise = np.array([gumbel(SamplingParams(), position, range(8)) for position in range(4000)])
    assert noise.mean(axis=0) == pytest.approx(np.euler_gamma, abs=0.07)
    assert noise.std(axis=0) == pytest.approx(np.pi / 6**0.5, abs=0.07)
    pairs = np.corrcoef(np.hstack([noise[:-1], noise[1:]]).T)
    assert np.abs(pairs - np.eye(16)).max() < 0.07


@pytest.mark.parametrize("top_k", [0, 40])
def test_a_draw_depends_on_seed_choice_and_position_alone(top_k):
    def draws(**fields):
        sampler = Sampler(SamplingParams(temperature=1, top_k=top_k, **fields), None)
        return [sampler.choose(logits(), [0] * position, None).token for position in range(30)]

    assert draws(seed=1) == draws(seed=1)
    assert len({tuple(draws(seed=s, choice=c)) for s in (1, 2) for c in (0, 1)}) == 4


@pytest.mark.parametrize(
    ("settings", "answer", "token"),
    [
        ({"logit_bias": ((999, 5.0),)}, [], 999),
        ({"presence_penalty": 0.3}, [3, 3], 3),
        ({"frequency_penalty": 0.3}, [3, 3], 255),
    ],
)
def test_bias_and_penalties_move_the_greedy_choice(settings, answer, token):
    assert Sampler(SamplingParams(**settings), None).choose(logits(), answer, None).token == token


def test_logprobs_are_the_distributions_own():
    choice = Sampler(SamplingParams(), 2).choose(logits(), [], None)
    assert [token for token, _ in choice.top] == [3, 255]
    assert np.exp([choice.logprob, choice.top[1][1]]) == pytest.approx([0.4, 0.25])


@pytest.mark.parametrize(("last_n", "penalised"), [(0, ""), (1, "c"), (3, "bc"), (-1, "abc")])
@pytest.mark.parametrize("level", [4.0, -4.0])
def test_the_repeat_penalty_lowers_recent_tokens_of_prompt_and_answer_once(
    last_n, penalised, level
):
    sampler = Sampler(SamplingParams(repeat_penalty=2, repeat_last_n=last_n), 4, prompt=(0, 1))
    logprobs = dict(sampler.choose(np.full(4, level, np.float32), [2, 2], None).top)
    fall = 2 if level > 0 else 4  # a positive logit is divided, and a negative one multiplied
    wanted = [fall * (name in penalised) for name in "abc"]
    assert [logprobs[3] - logprobs[token] for token in range(3)] == pytest.approx(wanted)


def least_search(values, margins):
    """A search that finds no more than it must."""

    def search(count, margin, unranked):
        margins.append(margin)
        ranked = np.sort(np.delete(values, list(unranked)))[::-1]
        tokens = np.flatnonzero(values >= max(ranked[0] - margin, ranked[count - 1]))
        return tokens, values[tokens]

    return search


def test_a_search_gives_the_token_that_all_logits_would():
    random, second_searches = np.random.default_rng(0), 0
    options = {
        "temperature": [0, 0.01, 0.8, 0.8, 2],
        "top_k": [1, 5, 40, 40],
        "top_p": [0, 0.5, 0.95, 1],
        "min_p": [0, 0, 0.05, 0.3, 1],
        "repeat_penalty": [1, 1.5],
        "frequency_penalty": [0, 0.4],
    }
    for seed in range(2000):
        values = (random.standard_normal(300) * random.choice([0.5, 2, 6])).astype(np.float32)
        values = values.round(random.choice([0, 6]))  # with ties, and without
        fields = {name: random.choice(choices).item() for name, choices in options.items()}
        bias = ((int(values.argmax()), -3.0),) * (seed % 2)
        sampler = Sampler(SamplingParams(seed=seed, logit_bias=bias, **fields), None, prompt=(7,))
        answer, margins = random.choice(values.argsort()[-9:], 4).tolist(), []
        assert sampler.searches or (fields["min_p"], fields["top_p"]) == (0, 1)
        found = sampler.search(least_search(values, margins), answer)
        assert found == sampler.choose(values, answer, None), seed
        second_searches += len(margins) == 2
    assert 10 < second_searches < 300


@pytest.mark.parametrize(
    ("settings", "top_logprobs"),
    [
        ({}, 0),
        ({"temperature": 1, "top_p": 0.9}, None),
        ({"temperature": 1, "top_k": 1000, "top_p": 0.9}, None),
        ({"temperature": 1, "top_k": 40}, None),
        ({"logit_bias": ((5, 0.1),)}, None),
        ({"repeat_penalty": 0.9}, None),
        ({"presence_penalty": -0.1}, None),
        ({"frequency_penalty": -0.1}, None),
    ],
)
def test_a_choice_among_many_tokens_takes_no_search(settings, top_logprobs):
    assert not Sampler(SamplingParams(**settings), top_logprobs).searches
