"""Each head, trained briefly on the real model, drafts for requests that it has not seen."""

import itertools
from dataclasses import replace
from itertools import product

import pytest

from gnusnode.inference.drafters.causal_head import CausalDrafter, SurvivalProfiles, given_noise
from gnusnode.inference.drafters.drafter import DraftContext, DraftRequest
from gnusnode.inference.drafters.heads import store
from gnusnode.inference.drafters.heads.adoption import replay
from gnusnode.inference.drafters.heads.file_format import KINDS
from gnusnode.inference.drafters.heads.inference import HeadSession, TokenProbability
from gnusnode.inference.drafters.heads.recent_answers import RecentAnswers
from gnusnode.inference.drafters.heads.scoring import score
from gnusnode.inference.drafters.micro_diffusion import STEPS, MicroDiffusion
from gnusnode.inference.engine.request import SamplingParams
from gnusnode.inference.model.progress import unreported
from gnusnode.teaching.heads.distil import Distiller
from gnusnode.teaching.workspace import Checkpoints
from tests.support.engines import DECISIONS, complete, endless, ids
from tests.support.graphs import verified
from tests.support.trained_heads import (
    OPERATIONS,
    code,
    heads_in,
    neural_engine,
    record,
    request,
    trained_heads,
)

UNSEEN = {"code": code("joins", "strings"), "record": record("Karl", "Madrid")}


@pytest.fixture
def trained(model):
    return trained_heads(model)


def opening(sample, index):
    """A request, and the path at which a draft would begin after this many choices."""
    recorded = sample.recorded
    tokens, at = recorded.tokens.tolist(), int(recorded.free[index + 1])
    draft_request = DraftRequest(recorded.topic, tuple(tokens[: recorded.start]), (), DECISIONS)
    hidden = sample.hidden[index].astype("float32")
    return draft_request, DraftContext(tokens[:at], at, 0, None, hidden, int(recorded.free[index]))


def after(path, *guesses):
    return replace(path, tokens=[*path.tokens, *guesses], guesses=path.guesses + len(guesses))


@pytest.mark.parametrize("drafter", KINDS)
async def test_drafts_are_accepted_and_the_answer_is_that_of_plain_decoding(
    model, trained, tmp_path, drafter
):
    async with neural_engine(model, tmp_path, [trained.files[drafter]]) as (engine, _):
        for given in UNSEEN.values():
            asked = request(model, given | {"max_tokens": 20})
            plain = await complete(engine, asked, speculation="off", learn=False)
            drafted = await complete(engine, asked)
            assert ids(drafted) == ids(plain)
            assert drafted.account.by_drafter[drafter].accepted > 0


async def test_a_sampled_answer_is_the_same_with_heads_that_are_good_or_useless(
    model, trained, tmp_path
):
    files = [trained.files["tiny_causal_tree"], trained.useless("micro_diffusion")]
    async with neural_engine(model, tmp_path, files) as (engine, _):
        asked = replace(request(model, UNSEEN["record"]), sampling=SamplingParams(1.0, seed=7))
        plain = await complete(engine, asked, speculation="off")
        assert ids(await complete(engine, asked)) == ids(plain)


async def test_a_head_drafts_for_its_own_tenant_only(model, trained, tmp_path):
    async with neural_engine(model, tmp_path, trained.files.values()) as (engine, _):
        asked = request(model, UNSEEN["code"] | {"max_tokens": 8})
        other = await complete(engine, asked, topic=replace(asked.topic, tenant="other"))
        assert not any(tally.proposed for tally in other.account.by_drafter.values())


async def test_the_graph_learns_survival_profiles_and_fill_patterns_unless_told_not_to(
    model, trained, tmp_path
):
    files = [trained.files["frozen_micro_mtp"], trained.files["micro_diffusion"]]
    async with neural_engine(model, tmp_path, files) as (engine, graph):

        async def edges():
            await engine.forget("nobody")  # waits for the model's thread, which does the learning
            kinds = graph.stats().by_kind
            return kinds["survival_profile"].edges, kinds["fill_pattern"].edges

        await complete(engine, request(model, record("Lena", "Riga")), learn=False)
        assert await edges() == (0, 0)
        await complete(engine, request(model, UNSEEN["record"]))
        assert all(await edges())
        await complete(engine, request(model, record("Max", "Bern")))
        assert graph.stats().by_kind["fill_pattern"].proposed > 0


async def test_the_head_is_seldom_asked_where_its_guesses_rarely_survive(model, trained, tmp_path):
    async with neural_engine(model, tmp_path, []) as (_, graph):
        heads, survival = heads_in(tmp_path, model, trained.useless()), SurvivalProfiles(graph)
        drafter = CausalDrafter("frozen_micro_mtp", heads, survival)
        sample, verified = trained.samples[0], next(trained.verified_answers())

        def answered():
            guesser = drafter.open(opening(sample, 0)[0])
            count = sum(bool(guesser(opening(sample, index)[1])) for index in range(24))
            survival.learn(verified)
            return count

        assert [answered() for _ in range(5)][::4] == [24, 3]


async def test_a_branch_depends_on_its_own_path_and_not_on_the_order_of_asking(
    model, trained, tmp_path
):
    async with neural_engine(model, tmp_path, []) as (_, graph):
        heads = heads_in(tmp_path, model, trained.files["tiny_causal_tree"])
        tree = CausalDrafter("tiny_causal_tree", heads, SurvivalProfiles(graph))
        draft_request, root = opening(trained.samples[0], 5)
        guesser = tree.open(draft_request)
        left, right = (after(root, guess.token) for guess in guesser(root))
        first = guesser(left), guesser(right)
        assert first[0] != first[1]
        assert (tree.open(draft_request)(right), guesser(left)) == first[::-1]


@pytest.fixture
def ship(tmp_path, monkeypatch):
    """Makes a file the shipped head, for the tests' model."""

    def ship(data):
        monkeypatch.setattr(store, "SHIPPED", tmp_path / "shipped.safetensors")
        store.SHIPPED.write_bytes(data)

    return ship


@pytest.mark.parametrize("better", ["shipped", "own"])
async def test_a_family_settles_on_the_better_of_the_shipped_head_and_its_own(
    model, trained, tmp_path, ship, better
):
    good, bad = trained.files["frozen_micro_mtp"], trained.useless()
    ship(good if better == "shipped" else bad)
    own = bad if better == "shipped" else good
    async with neural_engine(model, tmp_path, [own]) as (engine, _):
        accepted = []
        for verb in OPERATIONS[:5]:
            answer = await complete(engine, request(model, code(verb)))
            accepted.append(answer.account.by_drafter["frozen_micro_mtp"].accepted)
    assert (accepted[0] > 10) == (better == "own")
    assert min(accepted[2:]) > 10


def test_training_goes_on_from_the_shipped_head_and_must_beat_it(model, trained, tmp_path, ship):
    ship(trained.files["frozen_micro_mtp"])
    heads, ticks = heads_in(tmp_path, model), itertools.count()
    checkpoints = Checkpoints(tmp_path / "training", "run")
    distiller = Distiller(heads, "default", None, checkpoints, unreported, ticks.__next__)
    (result,) = distiller.run(trained.samples, ["frozen_micro_mtp"], 8)
    assert result.incumbent == trained.results["frozen_micro_mtp"].score
    assert result.score.first == pytest.approx(result.incumbent.first, abs=0.1)
    assert result.installed == (result.score.gain > result.incumbent.gain)


def test_the_shipped_head_is_left_out_for_another_model_or_a_budget_of_nothing(
    model, trained, tmp_path, ship
):
    assert not heads_in(tmp_path, model).shipped
    ship(trained.files["frozen_micro_mtp"])
    assert heads_in(tmp_path, model).loaded == {"frozen_micro_mtp", "tiny_causal_tree"}
    assert not heads_in(tmp_path, model, budget_mb=0).loaded


def test_a_damaged_shipped_head_is_refused_by_name_until_it_is_mended(
    model, trained, tmp_path, ship
):
    ship(trained.files["frozen_micro_mtp"][:-9])
    heads = heads_in(tmp_path, model)
    assert "Install gnusnode again" in heads.refused[store.SHIPPED]
    ship(trained.files["frozen_micro_mtp"])
    heads.reload()
    assert heads.shipped and not heads.refused


def test_the_draws_noise_can_put_the_runner_up_first():
    choices = [TokenProbability(7, 0.5), TokenProbability(8, 0.3)]
    favoured, other = given_noise(choices, [-0.5, 2.0])
    assert (favoured.token, other.token) == (8, 7)
    assert 0.5 < favoured.probability < 1 - other.probability


async def test_a_block_takes_fewer_steps_than_it_has_holes(model, trained, tmp_path, monkeypatch):
    steps, denoise = [], HeadSession.denoise
    monkeypatch.setattr(HeadSession, "denoise", lambda *given: steps.append(1) or denoise(*given))
    async with neural_engine(model, tmp_path, []) as (_, graph):
        heads = heads_in(tmp_path, model, trained.files["micro_diffusion"])
        draft_request, path = opening(trained.samples[0], 2)
        guesser = MicroDiffusion(heads, graph, model.tokenizer).open(draft_request)
        while guesses := guesser(path):
            path = after(path, guesses[0].token)
    assert len(steps) <= STEPS < path.guesses


def test_a_long_text_reads_the_same_whether_it_was_followed_or_met_at_once(
    model, trained, tmp_path
):
    (head,) = heads_in(tmp_path, model, trained.files["frozen_micro_mtp"]).held.values()
    _, start = opening(trained.samples[0], 0)
    text = [token for each in trained.samples for token in each.recorded.tokens.tolist()]
    follower = HeadSession(head, 10)
    for end in range(10, 1000, 31):
        path = DraftContext(text[:end], end, 0, None, start.hidden, end - 1)
        follower.guess(after(path, *range(100, 130)))
        assert follower.guess(path) == HeadSession(head, 10).guess(path)


@pytest.mark.parametrize("drafter", KINDS)
async def test_heads_draft_for_and_are_scored_on_the_shortest_texts(
    model, trained, tmp_path, drafter
):
    head = heads_in(tmp_path / "scored", model).parse(trained.files[drafter])
    recent = RecentAnswers(100)
    async with neural_engine(model, tmp_path, [trained.files[drafter]]) as (engine, _):
        for prompt, length in product((1, 2), (1, 2, 3)):
            asked = endless(model, "", max_tokens=length)
            asked = replace(asked, prompt=asked.prompt[-prompt:])
            plain = await complete(engine, asked, speculation="off", learn=False)
            assert ids(await complete(engine, asked)) == ids(plain)
            recent.keep(verified(ids(plain), prompt=asked.prompt, topic=asked.topic))
            kept = recent.recent("default")
            samples = [await replay(recorded, engine.states) for recorded in kept]
            assert score(head, samples).positions == sum(each.guessable for each in kept)
