"""Several adapters and the bare model, served at once."""

from dataclasses import replace
from itertools import groupby

import pytest

from gnusnode.base.errors import ModelError, Unavailable
from gnusnode.inference.model.forward import Row
from gnusnode.inference.model.loading import load_model
from gnusnode.inference.model.settings import ModelSettings
from tests.inference.model.kernels.tiny import write_adapter
from tests.support.engines import complete, endless, ids, oracle, running_engine, together


@pytest.fixture(scope="module")
def files(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return [write_adapter(folder / f"{seed}.gguf", model.path, 8, seed, 0.3) for seed in (1, 2)]


def watch(runtime, monkeypatch):
    """The set of adapters in each pass from now on."""
    run, passes = runtime.run, []

    def watched(rows, hidden):
        passes.append({row.adapter for row in rows})
        return run(rows, hidden)

    monkeypatch.setattr(runtime, "run", watched)
    return passes


def loaded(model, adapter):
    """The engine must be idle."""
    unused = model.runtime.sequences // 2
    try:
        model.runtime.run([Row(0, 0, (unused,), False, adapter)])
    except ModelError:
        return False
    model.runtime.truncate(unused, 0)
    return True


async def test_adapters_share_passes_and_give_the_answers_that_they_give_alone(
    model, files, monkeypatch
):
    request = endless(model, "Describe the sea.", max_tokens=12, score=True)
    async with running_engine(model, cached_prefixes=0) as engine:
        bare = await complete(engine, request, speculation="off")
        adapters = [None, *map(model.runtime.load_adapter, files)]
        requests = [replace(request, adapter=adapter) for adapter in adapters]
        alone = [await complete(engine, one, speculation="off") for one in requests]
    assert len({answer.logprob for answer in alone}) == 3
    assert alone[0].logprob == bare.logprob
    passes = watch(model.runtime, monkeypatch)
    async with running_engine(model, [oracle(ids(alone[1]))]) as engine:
        shared = await together(engine, requests)
    assert [(ids(shared[i]), shared[i].logprob) for i in range(3)] == [
        (ids(answer), answer.logprob) for answer in alone
    ]
    assert set(adapters) in passes
    for adapter in adapters[1:]:
        model.runtime.unload_adapter(adapter)


async def test_a_cached_prompt_serves_only_its_own_adapter(model, files):
    request = endless(model, "Describe the sea.", max_tokens=1)
    async with running_engine(model) as engine:
        adapter = await engine.load_adapter(files[0])
        answers = [await complete(engine, request, adapter=one) for one in (None, adapter) * 2]
    whole = len(request.prompt) - 1
    assert [answer.cached_tokens for answer in answers] == [0, 0, whole, whole]


async def test_an_unloaded_adapter_stays_until_its_last_user_is_done(model, files):
    async with running_engine(model) as engine:
        adapter = await engine.load_adapter(files[0])
        request = endless(model, "Describe the sea.", max_tokens=6, adapter=adapter)
        with engine.using(adapter):
            async with engine.generate(request) as running:
                await engine.unload_adapter(adapter)
                text = "".join([chunk.text async for chunk in running])
            assert (await complete(engine, request)).text == text
        with pytest.raises(Unavailable, match=r"1\.gguf has been unloaded"):
            await complete(engine, request)
        assert len((await complete(engine, request, adapter=None)).tokens) == 6
        assert not loaded(model, adapter)


async def test_an_engine_that_stops_frees_its_adapters(model, files):
    async with running_engine(model) as engine:
        adapter = await engine.load_adapter(files[0])
        assert loaded(model, adapter)
    assert not loaded(model, adapter)


async def test_the_engine_serves_on_after_it_refuses_a_file(model, tmp_path):
    (tmp_path / "bad.gguf").write_bytes(b"GGUF")
    async with running_engine(model) as engine:
        with pytest.raises(ModelError, match=r"bad\.gguf is damaged"):
            await engine.load_adapter(tmp_path / "bad.gguf")
        assert (await complete(engine, endless(model, "Hello", max_tokens=2))).text


async def test_on_llama_cpps_kernels_adapters_take_turns_of_several_passes(files, monkeypatch):
    stock = load_model(ModelSettings(name="smollm2-135m", threads=1, context=256, kernels="stock"))
    request = endless(stock, "Describe the sea.", max_tokens=20, speculation="off")
    async with running_engine(stock, []) as engine:
        adapted = replace(request, adapter=await engine.load_adapter(files[0]))
        passes = watch(stock.runtime, monkeypatch)
        answers = await together(engine, [request, adapted])
    stock.runtime.close()
    assert ids(answers[0]) != ids(answers[1])
    assert len(list(groupby(passes))) == 4
