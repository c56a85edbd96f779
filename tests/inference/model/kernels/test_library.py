"""The choice among the instruction sets."""

import ctypes
import platform
from contextlib import closing
from typing import get_args, get_type_hints

import pytest

from gnusnode.inference.model.kernels import library
from gnusnode.inference.model.llama.context import LlamaContext
from gnusnode.inference.model.llama.kernel_selection import open_context
from gnusnode.inference.model.settings import ModelSettings
from tests.inference.model.kernels import tiny
from tests.inference.model.kernels.compiling import SETS

pytestmark = pytest.mark.usefixtures("kernels")
load = library.load.__wrapped__


def bits(*places):
    return sum(1 << place for place in places)


# The places are those of Intel's manual, and the words those of `Features` in c/cpu.h.
AVX = bits(0, 9, 12, 19, 20, 23, 27, 28, 29)
FMA, OSXSAVE, AVX2, AVX512F = bits(12), bits(27), bits(5), bits(16)
AVX512, VNNI, AVX_VNNI = AVX2 | AVX512F | bits(17, 30, 31), bits(11), bits(4)
X86 = {
    "Ivy Bridge": ((AVX - FMA, 0, 0, 0, 0x7), []),
    "Haswell": ((AVX, AVX2, 0, 0, 0x7), ["avx2"]),
    "Haswell, booted without XSAVE": ((AVX - OSXSAVE, AVX2, 0, 0, 0), []),
    "Haswell, whose system saves only SSE": ((AVX, AVX2, 0, 0, 0x3), []),
    "Knights Landing": ((AVX, AVX2 | AVX512F, 0, 0, 0xE7), ["avx2"]),
    "Skylake-SP": ((AVX, AVX512, 0, 0, 0xE7), ["avx512", "avx2"]),
    "Ice Lake": ((AVX, AVX512, VNNI, 0, 0xE7), ["avx512-vnni", "avx512", "avx2"]),
    "Ice Lake, whose system saves only AVX": ((AVX, AVX512, VNNI, 0, 0x7), ["avx2"]),
    "N100": ((AVX, AVX2, 0, AVX_VNNI, 0x7), ["avx-vnni", "avx2"]),
    "Sapphire Rapids": (
        (AVX, AVX512, VNNI, AVX_VNNI, 0x602E7),
        ["avx512-vnni", "avx512", "avx-vnni", "avx2"],
    ),
}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="The Arm sets are tried under qemu.")
@pytest.mark.parametrize(("words", "wanted"), X86.values(), ids=X86)
def test_a_set_needs_both_the_cpu_and_the_system(words, wanted):
    find = library._open("cpu", {"set_for": (ctypes.c_char_p, None)}).set_for
    features = (ctypes.c_uint32 * 5)(*words)
    assert [name.decode() for rank in range(5) if (name := find(features, rank))] == wanted


def test_every_set_that_is_built_can_be_named():
    built = {name for sets in SETS.values() for name in sets}
    assert set(get_args(get_type_hints(ModelSettings)["kernels"])) == built | {"auto", "stock"}


def test_every_set_of_this_cpu_gives_the_same_bytes(tmp_path):
    path = tiny.write_model(tmp_path / "model.gguf", tiny.Shape("granite", 8, 2, 64, "Q5_0"))
    lora, results = tiny.write_adapter(tmp_path / "lora.gguf", path), set()
    for name in library.cpu_sets():
        with closing(
            LlamaContext(path, ModelSettings(threads=1, kernels=name), 2, ours=True)
        ) as one:
            bare = tiny.logits_of(one, tiny.rows_of(tiny.tokens(90)), 41)
            rows = tiny.rows_of(tiny.tokens(9), 1, adapter=one.load_adapter(lora))
            results.add(bare.tobytes() + tiny.logits_of(one, rows).tobytes())
            assert one.kernels == name
    assert len(results) == 1


def test_a_set_that_was_not_built_gives_way_to_the_next(kernels, monkeypatch):
    monkeypatch.setattr(library, "cpu_sets", lambda: ["avx1024", kernels.name])
    assert load().name == kernels.name


def test_a_set_that_fails_its_self_test_gives_way_to_the_next(kernels, monkeypatch):
    real = library._open

    def faulty(name, signatures):
        opened = real(kernels.name, signatures)
        opened.name = name
        if name == "faulty":
            opened.kernels_digest = lambda: library.DIGEST ^ 1
        return opened

    monkeypatch.setattr(library, "_open", faulty)
    monkeypatch.setattr(library, "cpu_sets", lambda: ["faulty", "sound"])
    assert load().name == "sound"
    with pytest.raises(library.NoKernels, match="self-test"):
        load("faulty")


def test_a_named_set_that_the_cpu_lacks_is_never_run(tmp_path):
    foreign = "neon" if platform.machine() == "x86_64" else "avx2"
    path = tiny.write_model(tmp_path / "model.gguf", tiny.COVERED[0])
    with closing(open_context(path, ModelSettings(threads=1, kernels=foreign))) as runtime:
        assert (runtime.kernels, runtime.fallback) == ("stock", f"this CPU lacks {foreign}")


def test_a_stale_build_is_not_used(monkeypatch):
    monkeypatch.setattr(library, "VERSION", library.VERSION + 1)
    with pytest.raises(library.NoKernels, match="install gnusnode again"):
        load()
