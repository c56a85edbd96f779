"""ONNX Runtime GenAI and OpenVINO GenAI, each on its own export of the model's checkpoint."""

import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from benchmarks.peers.environment import FOLDER, Environment
from benchmarks.peers.granite import as_plain_granite
from benchmarks.peers.peer import Peer
from gnusnode.cli.bench.workload import BenchError
from gnusnode.inference.model.files import hub, names
from gnusnode.inference.model.progress import unreported

SERVERS = Path(__file__).parent / "servers"
ONNX = Environment(("onnxruntime-genai==0.18.0", "onnx", "onnx-ir"))
# OpenVINO sends nothing without its telemetry package. torchvision fails beside torch's CPU build.
OPENVINO = Environment(
    ("openvino-genai==2026.4.1.0", "optimum-intel==2.4.0"), ("openvino-telemetry", "torchvision")
)
SCRATCH = "scratch"  # a folder in an export, until that is finished
SHORT_DRAFTS = "--ngram 3 --draft 4"
LONG_DRAFTS = "--ngram 4 --draft 16"
CANDIDATES = "", SHORT_DRAFTS, LONG_DRAFTS


def onnx_runtime(model: str, threads: int) -> Peer:
    def export(pruned: bool) -> Path:
        def builder(checkpoint: Path, out: Path) -> list[str]:
            places = ["-i", checkpoint, "-o", out, "-c", out / SCRATCH]
            extra = ["accuracy_level=4", f"prune_lm_head={str(pruned).lower()}", "hf_token=false"]
            options = [*places, "-p", "int4", "-e", "cpu", "--extra_options", *extra]
            return ONNX.command("python", "-m", "onnxruntime_genai.models.builder", *options)

        return _exported(model, ONNX, "pruned" if pruned else "whole", builder)

    # The pruned one gives only a pass's last logits, so it reads prompts faster and cannot draft.
    pruned, whole = export(pruned=True), export(pruned=False)

    def command(socket: Path, flags: list[str]) -> list[str]:
        arguments = [whole if "--ngram" in flags else pruned, socket, "--threads", threads, *flags]
        return ONNX.command("python", SERVERS / "onnx_server.py", *arguments)

    return Peer("onnx", command, CANDIDATES, {"edit": LONG_DRAFTS})


def openvino(model: str, threads: int) -> Peer:
    def exporter(checkpoint: Path, out: Path) -> list[str]:
        plain = as_plain_granite(checkpoint, out / SCRATCH)
        source = ["--model", plain, "--task", "text-generation-with-past"]
        weights = ["--weight-format", "int4", "--sym", "--group-size", 128]
        return OPENVINO.command("optimum-cli", "export", "openvino", *source, *weights, out)

    export = _exported(model, OPENVINO, "int4", exporter)

    def command(socket: Path, flags: list[str]) -> list[str]:
        arguments = [export, socket, "--threads", threads, *flags]
        return OPENVINO.command("python", SERVERS / "openvino_server.py", *arguments)

    return Peer("openvino", command, CANDIDATES, {"edit": LONG_DRAFTS})


def _exported(
    model: str, environment: Environment, kind: str, command: Callable[[Path, Path], list[str]]
) -> Path:
    source = names.parse(model)
    if isinstance(source, Path):
        raise BenchError(f"The libraries need a checkpoint, and {model} is a GGUF file.")
    environment.install()
    folder = FOLDER / names.cache_key(source)
    export = folder / f"{environment.folder.name}-{kind}"
    if not export.exists():
        unfinished = folder / "unfinished"
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        subprocess.run(command(_checkpoint(source, folder), unfinished), check=True)
        shutil.rmtree(unfinished / SCRATCH, ignore_errors=True)
        unfinished.rename(export)
    return export


def _checkpoint(source: names.Folder | names.Repository, folder: Path) -> Path:
    if isinstance(source, names.Folder):
        return source.path
    workspace = folder / "checkpoint"
    workspace.mkdir(exist_ok=True)
    return hub.download(source, workspace, unreported)[0]
