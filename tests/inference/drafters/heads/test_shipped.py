"""The head in the package, on the default model that it was made for."""

from dataclasses import replace

import pytest

from gnusnode.base.constants import MB
from gnusnode.inference.drafters.heads.store import SHIPPED
from gnusnode.inference.engine.request import SamplingParams
from gnusnode.inference.model.loading import load_model
from gnusnode.inference.model.settings import DEFAULT_MODEL, ModelSettings
from tests.support.engines import complete, ids, request_for
from tests.support.trained_heads import neural_engine


@pytest.fixture(scope="module")
def default_model():
    loaded = load_model(ModelSettings(name=DEFAULT_MODEL, threads=1, context=512))
    yield loaded
    loaded.runtime.close()


def test_it_is_small():
    assert SHIPPED.stat().st_size <= 10 * MB


@pytest.mark.parametrize(
    "sampling", [SamplingParams(), SamplingParams(0.8, 0.95, 40, 0.05, seed=3)]
)
async def test_a_fresh_node_drafts_for_any_tenant_and_the_answer_is_the_same(
    default_model, tmp_path, sampling
):
    question = "Why do leaves change colour in the autumn?"
    asked = request_for(default_model, question, tenant="other", max_tokens=48)
    asked = replace(asked, sampling=sampling)
    async with neural_engine(default_model, tmp_path, []) as (engine, _):
        plain = await complete(engine, asked, speculation="off", learn=False)
        drafted = await complete(engine, asked)
    assert ids(drafted) == ids(plain)
    assert drafted.account.passes < 0.85 * plain.account.passes
