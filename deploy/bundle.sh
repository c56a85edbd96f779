#!/bin/sh
# Makes a folder from which deploy/install.sh needs no compiler and no network.
#
#   bundle.sh FOLDER [MODEL]    MODEL is a name or a hub id
#
# Run it on the devices' architecture, Python version and Debian release.
set -eu

out=${1:?Name the folder to make.}
[ ! -e "$out/wheels" ] || { echo "$out already holds a bundle. Name a new folder." >&2 && exit 1; }
source=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# llama.cpp for the architecture's oldest CPU. Our kernels, which do most of a pass, look at the
# CPU when they start.
export CMAKE_ARGS="-DLLAVA_BUILD=OFF -DGGML_NATIVE=OFF -DGGML_OPENMP=OFF"
for extension in SSE42 AVX AVX2 BMI2 FMA F16C; do
    CMAKE_ARGS="$CMAKE_ARGS -DGGML_$extension=OFF"
done

PYTHON=$python "$source/deploy/build-tools.sh"
"$python" -m venv "$work/venv"
mkdir -p "$out"
# Not pip's cache, whose llama.cpp was built for this very CPU.
"$work/venv/bin/pip" wheel --quiet --no-cache-dir --wheel-dir "$out/wheels" \
    --constraint "$source/constraints.txt" "$source" pip
"$work/venv/bin/pip" install --quiet --no-index --find-links "$out/wheels" gnusnode
GNUSNODE_CACHE=$work "$work/venv/bin/gnusnode" model pull "${2:-smollm2-360m}"
cp -r "$work/models" "$source/deploy" "$source/systemd" "$source/LICENSE" "$out"
echo "Copy $out to a device, and run deploy/install.sh in it as root."
