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

"$source/deploy/build-tools.sh"
# Without OpenMP, whose library a device may lack.
llama=$(CMAKE_ARGS="-DGGML_OPENMP=OFF ${CMAKE_ARGS:-}" "$source/deploy/llama-wheel.sh")
"$python" -m venv "$work/venv"
"$source/deploy/copy-source.sh" "$work/source"
mkdir -p "$out/wheels"

"$work/venv/bin/pip" wheel --quiet --no-cache-dir --find-links "$out/wheels" \
    --constraint "$source/constraints.txt" --wheel-dir "$work/wheels" "$llama" "$work/source" pip
"$work/venv/bin/pip" install --quiet --no-compile --no-index --find-links "$work/wheels" gnusnode
GNUSNODE_CACHE=$work "$work/venv/bin/gnusnode" model pull "$model"

for part in "$work/wheels" "$work/models" "$source/deploy" "$source/systemd" "$source/LICENSE"; do
    rm -rf "${out:?}/${part##*/}"
    cp -r "$part" "$out"
done
# A device with no network can load no other.
sed -i "/^\[model\]/,/^#name = /s|^#name = .*|name = \"$model\"|" "$out/deploy/config.example.toml"
echo "Copy $out to a device, and run deploy/install.sh in it as root."
