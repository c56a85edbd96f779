#!/bin/sh
# Makes a folder from which deploy/install.sh needs no compiler and no network.
#
#   bundle.sh FOLDER [MODEL]    MODEL is a name or a hub id
#
# Run it on the devices' architecture, Python version and Debian release. Run again on the same
# folder, after a failure or for a newer gnusnode, it keeps the wheels that still fit.
set -eu

out=${1:?Name the folder to make.}
model=${2:-granite-4.0-350m}
source=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
if [ -n "$(ls -A "$out" 2>/dev/null)" ] && [ ! -d "$out/wheels" ]; then
    echo "bundle.sh: $out holds something else. Name a new folder, or a bundle." >&2
    exit 1
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# llama.cpp for the architecture's oldest CPU. Our kernels, which do most of a pass, look at the
# CPU when they start.
export CMAKE_ARGS="-DLLAVA_BUILD=OFF -DGGML_NATIVE=OFF -DGGML_OPENMP=OFF"
for extension in SSE42 AVX AVX2 BMI2 FMA F16C; do
    CMAKE_ARGS="$CMAKE_ARGS -DGGML_$extension=OFF"
done
export SKBUILD_CMAKE_DEFINE="CMAKE_PROJECT_llama.cpp_INCLUDE=$source/deploy/lean.cmake"

PYTHON=$python "$source/deploy/build-tools.sh"
"$python" -m venv "$work/venv"
"$source/deploy/copy-source.sh" "$work/source"
mkdir -p "$out/wheels"

# Not pip's cache, whose llama.cpp was built for this very CPU.
wheels() {
    "$work/venv/bin/pip" wheel --quiet --no-cache-dir --find-links "$out/wheels" \
        --constraint "$source/constraints.txt" --wheel-dir "$@"
}
echo "A new bundle compiles llama.cpp, which takes several minutes."
wheels "$out/wheels" --no-deps llama-cpp-python # by itself, so that no later failure loses it
wheels "$work/wheels" "$work/source" pip
"$work/venv/bin/pip" install --quiet --no-compile --no-index --find-links "$work/wheels" gnusnode
GNUSNODE_CACHE=$work "$work/venv/bin/gnusnode" model pull "$model"

for part in "$work/wheels" "$work/models" "$source/deploy" "$source/systemd" "$source/LICENSE"; do
    rm -rf "${out:?}/${part##*/}"
    cp -r "$part" "$out"
done
# A device with no network can load no other.
sed -i "/^\[model\]/,/^#name = /s|^#name = .*|name = \"$model\"|" "$out/deploy/config.example.toml"
echo "Copy $out to a device, and run deploy/install.sh in it as root."
