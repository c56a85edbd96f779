#!/bin/sh
# Installs the system packages that building gnusnode needs, or names them if it may not.
set -eu
python=${PYTHON:-python3}
missing=

need() {
    package=$1
    shift
    "$@" >/dev/null 2>&1 || missing="$missing $package"
}

has_header() {
    echo "#include <$1>" | cc -E -I"$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')" -
}

need build-essential c++ --version
need cmake cmake --version
need curl curl --version
need python3-venv "$python" -c 'import ensurepip'
need python3-dev has_header Python.h
need libgmp-dev has_header gmp.h

if [ -n "$missing" ]; then
    sudo=
    [ "$(id -u)" = 0 ] || sudo="sudo -n"
    # shellcheck disable=SC2086
    if ! { command -v apt-get >/dev/null && $sudo apt-get update -qq && $sudo apt-get install -y -qq $missing; }; then
        echo "gnusnode needs these system packages (Debian's names):$missing" >&2
        echo "Install them, as with: sudo apt-get install$missing" >&2
        exit 1
    fi
fi

"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
    echo "gnusnode needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12" >&2
    exit 1
}
