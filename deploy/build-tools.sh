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

has_gmp() {
    echo '#include <gmp.h>' | cc -E -
}

find_missing() {
    missing=
    need build-essential c++ --version
    need cmake cmake --version
    need curl curl --version
    need libgmp-dev has_gmp
    # By version, since python3-dev is for the system's default Python, which may be another.
    need "python$version-venv" "$python" -c 'import ensurepip'
    need "python$version-dev" test -e "$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h"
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
