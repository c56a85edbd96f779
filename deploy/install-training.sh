#!/bin/sh
# Installs the `train` extra for a Python, by default that of .venv.
#
# On Linux, pip's usual torch brings gigabytes of CUDA libraries. So a machine with no NVIDIA GPU
# gets torch's CPU build: from wherever pip looks, or else from PyTorch's index, or from the mirror
# of it that TORCH_INDEX names. The usual build is the last resort, and TORCH=usual asks for it.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
python=${1:-$root/.venv/bin/python}
index=${TORCH_INDEX:-https://download.pytorch.org/whl/cpu}

install() {
    "$python" -m pip install --quiet --constraint "$root/constraints.txt" "$@"
}

has_torch() {
    "$python" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))'
}

if [ "$(uname)" = Linux ] && [ "${TORCH:-}" != usual ] && ! has_torch && ! nvidia-smi >/dev/null 2>&1; then
    cpu_build=$(grep '^torch==' "$root/constraints.txt")+cpu
    # That index lacks our versions of torch's dependencies, so they come with the last line.
    install --no-deps "$cpu_build" 2>/dev/null ||
        install --no-deps --index-url "$index" --retries 1 --timeout 30 "$cpu_build" ||
        echo "Taking the usual torch instead. It also runs without a GPU, but takes gigabytes." >&2
fi
install torch transformers
