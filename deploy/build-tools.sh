#!/bin/sh
# Installs the system packages that building gnusnode needs, or names them if it may not.
set -eu
python=${PYTHON:-python3}

# As `requires-python` in pyproject.toml.
version=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null) || true
case $version in
    3.11 | 3.12 | 3.13) ;;
    *)
        echo "gnusnode needs Python 3.11, 3.12 or 3.13, and $python is ${version:-not installed}." >&2
        echo "Install one and name it, as in: PYTHON=python3.12 make" >&2
        exit 1
        ;;
esac

need() {
    package=$1
    shift
    "$@" >/dev/null 2>&1 || missing="$missing $package"
}

has_header() {
    echo "#include <$1>" | cc -E -
}

# Vulkan's own SDK has everything, and CMake finds it by this variable.
wants_system_vulkan() {
    [ -z "${VULKAN_SDK:-}" ] && echo "${CMAKE_ARGS:-}" | grep -Eqi 'GGML_VULKAN=(on|1|true|yes)'
}

find_missing() {
    missing=
    need build-essential c++ --version
    need cmake cmake --version
    need curl curl --version
    need libgmp-dev has_header gmp.h
    # By version, since python3-dev is for the system's default Python, which may be another.
    need "python$version-venv" "$python" -c 'import ensurepip'
    need "python$version-dev" test -e "$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h"
    if wants_system_vulkan; then
        need libvulkan-dev has_header vulkan/vulkan.h
        need glslc glslc --version
        need spirv-headers has_header spirv/unified1/spirv.h
    fi
}

find_missing
if [ -n "$missing" ] && command -v apt-get >/dev/null; then
    sudo=
    [ "$(id -u)" = 0 ] || sudo="sudo -n"
    # shellcheck disable=SC2086
    $sudo apt-get update -qq && $sudo apt-get install -y -qq $missing && find_missing
fi
if [ -n "$missing" ]; then
    echo "gnusnode needs these system packages (Debian's names):$missing" >&2
    echo "Install them, as with: sudo apt-get install$missing" >&2
    exit 1
fi
# llama.cpp's build would fail on this only after minutes.
if wants_system_vulkan && ! has_header vulkan/vulkan.h | grep -q VkLayerSettingEXT; then
    echo "llama.cpp needs newer Vulkan headers than this system's libvulkan-dev." >&2
    echo "Install the Vulkan SDK and set VULKAN_SDK, or build on a later release of the system." >&2
    exit 1
fi
