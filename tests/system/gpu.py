"""The GPU path, on Mesa's software Vulkan device: `python -m tests.system.gpu`.

It needs micromamba and the training packages. The first run fetches the driver and builds
llama.cpp's Vulkan back end into the user's cache, which takes minutes, and leaves .venv as it is.
This process stays on the CPU, whose results are the reference. Nothing is timed.
"""

import json
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import numpy as np

from gnusnode.base.home import VersionedJsonFile
from gnusnode.inference.engine.cost_profiler import cost_key
from gnusnode.inference.model.llama.kernel_selection import open_context
from gnusnode.inference.model.loading import load_model
from gnusnode.inference.model.settings import ModelSettings
from tests.inference.model.checkpoints import converted, write_checkpoint
from tests.inference.model.kernels import tiny
from tests.support import vulkan
from tests.support.daemons import TEST_SETTINGS, Daemon, gnusnode
from tests.support.engines import COSTS
from tests.support.specialists import random_specialist
from tests.support.trained_heads import code, heads_in, trained_heads

MODEL, ALL, SOME = TEST_SETTINGS["model.name"], -1, 10
# Granite's, a sliding window, and a hybrid.
SHAPES = tiny.COVERED[4], tiny.COVERED[3], tiny.HYBRIDS[1]
ROUNDING = 0.1  # of the spread of the values. A wrong row or a lost adapter gives about 1
HEAD, LOOKUP = "frozen_micro_mtp", "context_lookup"
COPY = "Repeat exactly: the quick brown fox jumps over the lazy dog."
SHELVES = {"apples": "north", "hammers": "south"}


def passes(path, adapter_path, gpu_layers):
    """What a context gives for several kinds of pass, and whether it calls itself exact."""
    settings = ModelSettings(threads=1, context=256, gpu_layers=gpu_layers)
    with closing(open_context(path, settings, sequences=8)) as runtime:
        assert runtime.on_gpu == bool(gpu_layers), "llama.cpp finds no Vulkan device"
        text, adapter = tiny.tokens(40), runtime.load_adapter(adapter_path)
        some = [row._replace(scored=row.position % 9 == 8) for row in tiny.rows_of(text)]
        kinds = {
            "one pass": lambda: tiny.logits_of(runtime, tiny.rows_of(text)),
            "an adapter": lambda: tiny.logits_of(runtime, tiny.rows_of(text, adapter=adapter)),
            "short passes": lambda: tiny.logits_of(runtime, tiny.rows_of(text), 5),
        }
        if runtime.can_rewind:
            kinds["cells out of order"] = lambda: tiny.backwards(runtime, text, 20)
            kinds["hidden states"] = lambda: runtime.run(some, hidden=True).hidden.copy()
        results = {}
        for kind, run in kinds.items():
            results[kind] = run()
            tiny.empty(runtime)
        return results, runtime.exact


def check_passes(folder, on_gpu):
    for shape in SHAPES:
        path = tiny.write_model(folder / f"{shape}.gguf", shape)
        adapter = tiny.write_adapter(folder / "adapter.gguf", path, only="ffn")
        wanted, _ = passes(path, adapter, 0)
        for layers in ALL, 2:
            got, exact = on_gpu(passes, path, adapter, layers)
            errors = {kind: np.std(got[kind] - wanted[kind]) / np.std(got[kind]) for kind in got}
            assert all(error < ROUNDING for error in errors.values()), (shape, layers, errors)
            assert exact == np.array_equal(got["one pass"], got["short passes"]), (shape, layers)
            print(f"{shape}, {layers} layers: within {max(errors.values()):.3f}, {exact=}")


def fix_costs(home, gpu_layers):
    """So that what is drafted does not hang on timing."""
    model = load_model(ModelSettings(name=MODEL, threads=1, gpu_layers=gpu_layers))
    VersionedJsonFile(home / "costs.json", dict).write({"for": cost_key(model)} | asdict(COSTS))
    model.runtime.close()


def teach_shelves(home, *flags, env=None):
    table = home.with_name("shelves.csv")
    rows = [
        f"{count} {goods},{shelf}" for count in range(2, 14) for goods, shelf in SHELVES.items()
    ]
    table.write_text("\n".join(["goods,shelf", *rows]))
    flags = "--input=goods", "--quick", "--home", home, "--set=model.threads=1", *flags
    done = gnusnode("teach", "shelves", table, *flags, env=env)
    assert done.returncode == 0, done.stdout + done.stderr


def furnish(home):
    """Give a home an MTP head, a specialist with an output head, and one with an adapter."""
    model = load_model(ModelSettings(name=MODEL, threads=1, context=2048))
    heads_in(home, model, trained_heads(model).files[HEAD])
    fix_costs(home, 0)
    named = f"--set=model.name={MODEL}"
    teach_shelves(home, named)
    adapter = random_specialist(home.parent, model)
    gnusnode("specialist", "import", adapter, "--home", home, named, check=True)
    model.runtime.close()
    return model.size_bytes


def answers(node):
    def ask(prompt, model=MODEL, **gnus):
        gnus["learn"] = False
        return node.chat(prompt, model=model, max_tokens=12, logprobs=True, gnus=gnus)

    bodies = {
        "plain": ask(COPY, speculation="off"),
        LOOKUP: ask(COPY, drafters=[LOOKUP]),
        HEAD: ask(code("adds")["messages"], drafters=[HEAD]),
    }
    together = {
        "in company": (COPY,),
        "adapter": (COPY, "orders"),
        "taught": ("70 hammers", "shelves"),
    }
    with ThreadPoolExecutor() as pool:
        replies = pool.map(lambda request: ask(*request), together.values())
        return bodies | dict(zip(together, replies, strict=True))


def text_of(body):
    return body["choices"][0]["message"]["content"]


def logprobs_of(body):
    return np.array([token["logprob"] for token in body["choices"][0]["logprobs"]["content"]])


def vector(node):
    """Of a text so long that llama.cpp would take it to a GPU, which rounds differently."""
    return node.http.post("/api/embed", json={"input": COPY * 5}).json()["embeddings"]


def check_answers(got, wanted, exact):
    for name in got.keys() - {"adapter"}:  # whose random weights leave tokens nearly tied
        assert text_of(got[name]) == text_of(wanted[name]), (name, text_of(got[name]))
    for drafter in LOOKUP, HEAD:
        accepted = got[drafter]["gnus"]["by_drafter"][drafter]["accepted"]
        assert accepted > 0, drafter
        print(
            f"  {drafter}: {accepted} of 12 tokens; {wanted[drafter]['gnus']['accepted']} on a CPU"
        )
    assert json.loads(text_of(got["taught"])) == {"shelf": SHELVES["hammers"]}
    assert abs(got["taught"]["gnus"]["confidence"] - wanted["taught"]["gnus"]["confidence"]) < 0.1
    adapted, bare = (logprobs_of(wanted[name])[0] for name in ("adapter", "plain"))
    assert abs(logprobs_of(got["adapter"])[0] - adapted) < abs(bare - adapted) / 2
    plain, *others = (logprobs_of(got[name]) for name in ("plain", LOOKUP, "in company"))
    assert exact == all(np.array_equal(plain, other) for other in others)


def check_serving(folder, on_gpu, env):
    """One home throughout, which must notice each change of `model.gpu_layers`."""
    home, settings = folder / "home", {"api.embedding_model": "all-minilm"}
    size = furnish(home)
    with Daemon(home, settings) as node:
        wanted, wanted_vector = answers(node), vector(node)
    for layers, least, most in (SOME, 0.3, 0.6), (ALL, 0.95, 1):
        on_gpu(fix_costs, home, layers)
        logging = env | {"GGML_VK_MEMORY_LOGGER": "1"}
        node = Daemon(home, settings | {"model.gpu_layers": layers}, env=logging)
        earlier = len(node.log)
        with node:
            got, status = answers(node), node.status()
            assert vector(node) == wanted_vector
        # The weights are the first buffer that llama.cpp asks a device for.
        share = int(re.search(r"vk_buffer_type_alloc_buffer\((\d+)", node.log[earlier:])[1]) / size
        exact = status["exact"]
        print(f"{MODEL}, {layers} layers: {share:.0%} of the file on the device, {exact=}")
        assert least < share <= most
        assert status["model"]["kernels"] == "gpu" and "llvmpipe" in status["model"]["fallback"]
        # It is far slower than the curve that it was given.
        assert all("slower than" in fault for fault in status["faults"]), status["faults"]
        check_answers(got, wanted, exact)


def check_teaching(folder, env):
    """On a model small enough to measure its own cost curve there, and to be taught."""
    home = folder / "tiny home"
    settings = {"model.name": converted(write_checkpoint(folder / "tiny")), "model.gpu_layers": ALL}
    with Daemon(home, settings, env=env) as node:
        flags = (f"--set={key}={value}" for key, value in settings.items())
        teach_shelves(home, *flags, env=os.environ | env)
        for goods, shelf in SHELVES.items():
            assert json.loads(text_of(node.chat(f"70 {goods}", model="shelves"))) == {
                "shelf": shelf
            }
        assert "llvmpipe" in node.status()["engine"]["costs"]["for"]
    print("A node on the device measures its costs, and is taught")
    with Daemon(home, settings, env=env | {"VK_DRIVER_FILES": str(folder / "none")}) as node:
        status = node.status()
        assert status["exact"] and status["model"]["kernels"] != "gpu"
        assert "finds no GPU" in node.log
        assert json.loads(text_of(node.chat("70 apples", model="shelves"))) == {"shelf": "north"}
    print("Without its driver it warns, and serves on the CPU")


def main():
    tools = [] if vulkan.BACKEND.exists() else ["micromamba", "cmake", "c++"]
    missing = [tool for tool in tools if not shutil.which(tool)]
    if missing or not find_spec("torch"):
        sys.exit(f"Missing {' and '.join(missing) or 'torch'}.\n{__doc__}")
    if tools:
        vulkan.build()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        env = vulkan.environment(folder)

        def on_gpu(function, *arguments):
            spawn = multiprocessing.get_context("spawn")
            with patch.dict(os.environ, env), ProcessPoolExecutor(1, spawn) as process:
                return process.submit(function, *arguments).result()

        check_passes(folder, on_gpu)
        check_teaching(folder, env)
        check_serving(folder, on_gpu, env)


if __name__ == "__main__":
    main()
