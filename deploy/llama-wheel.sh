#!/bin/sh
# Prints the path of a wheel of llama-cpp-python that runs on any CPU of this architecture, and
# builds it first if need be. CMAKE_ARGS adds options, such as a GPU's.
#
# pip's own cache ignores how a wheel was built, so it might hand back one for this very CPU.
set -eu
deploy=$(cd "$(dirname "$0")" && pwd)
pinned=$(grep '^llama-cpp-python==' "$deploy/../constraints.txt")
recipe=$({ echo "$pinned ${CMAKE_ARGS:-}" && uname -m && c++ --version && cat "$deploy/llama.cmake"; } | sha256sum)
folder=${XDG_CACHE_HOME:-${HOME:-/root}/.cache}/gnusnode-build/$(echo "$recipe" | cut -c -16)

if ! ls "$folder"/*.whl >/dev/null 2>&1; then
    echo "Compiling llama.cpp, which takes several minutes the first time." >&2
    mkdir -p "$folder"
    work=$(mktemp -d "$folder/work.XXXX")
    trap 'rm -rf "$work"' EXIT
    "${PYTHON:-python3}" -m venv "$work"
    SKBUILD_CMAKE_DEFINE="CMAKE_PROJECT_llama_cpp_INCLUDE=$deploy/llama.cmake" "$work/bin/pip" wheel --quiet \
        --no-cache-dir --no-deps --no-binary llama-cpp-python --wheel-dir "$work" "$pinned" >&2
    mv "$work"/*.whl "$folder"
fi
ls "$folder"/*.whl
