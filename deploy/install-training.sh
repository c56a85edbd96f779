#!/bin/sh
# Installs the `train` extra for a Python, by default that of .venv.
#
# On Linux, pip's usual torch brings gigabytes of CUDA libraries. So a machine with no NVIDIA GPU
# gets torch's CPU build, or a message that says where to find it. TORCH=usual takes the usual one.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
python=${1:-$root/.venv/bin/python}

install() {
    "$python" -m pip install --quiet --constraint "$root/constraints.txt" "$@"
}

has_torch() {
    "$python" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))'
}

if [ "$(uname)" = Linux ] && [ "${TORCH:-}" != usual ] && ! has_torch && ! nvidia-smi >/dev/null 2>&1; then
    cpu_build=$(grep '^torch==' "$root/constraints.txt")+cpu
    install "$cpu_build" || {
        echo "pip finds no $cpu_build. Run this again with one of these in the environment:" >&2
        echo "  PIP_EXTRA_INDEX_URL=URL   the index that PyTorch's \"Get Started\" page gives for Linux and CPU" >&2
        echo "  TORCH=usual               the build with CUDA, which also runs without a GPU, and takes gigabytes" >&2
        exit 1
    }
fi
install torch transformers peft
