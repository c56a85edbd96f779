"""Runs tiny models and heads on another build of the kernels: `python -m ... LIBRARY FOLDER`."""

import sys
from contextlib import closing
from importlib.machinery import ModuleSpec
from pathlib import Path

from gnusnode.inference.model.kernels import library
from gnusnode.inference.model.llama.context import LlamaContext
from gnusnode.inference.model.settings import ModelSettings
from tests.inference.model.kernels import random_heads, tiny

if __name__ == "__main__":
    installed, other = library.find_spec, ModuleSpec("kernels", None, origin=sys.argv[1])
    library.find_spec = lambda name: installed(name) if name.endswith("_cpu") else other
    for shape in *tiny.COVERED, *tiny.HYBRIDS[1:]:
        path = tiny.write_model(Path(sys.argv[2]) / f"{shape}.gguf", shape)
        with closing(LlamaContext(path, ModelSettings(threads=2), 4, ours=True)) as context:
            tiny.backwards(context, tiny.tokens(7), 3)
            assert context.plan.covers_all
            adapter = context.load_adapter(tiny.write_adapter(path.with_suffix(".lora"), path, 5))
            tiny.empty(context)
            first, second, last = tiny.rows_of(tiny.tokens(3), adapter=adapter)
            context.run([first._replace(scored=False), second._replace(allowed=b"\1"), last])
            tiny.empty(context)
            rows = [first._replace(searched=True, allowed=b"\7"), second._replace(searched=True)]
            assert all(len(search(3, 1, [1])[0]) for search in context.run(rows).searches.values())
    for shape in random_heads.SHAPES:
        assert all(ours for ours, _ in random_heads.both_guesses(shape))
