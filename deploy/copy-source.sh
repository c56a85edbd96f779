#!/bin/sh
# Copies what pip builds from into a new folder. Built in place, a checkout would be left with files
# that root owns, and an old build/ would bring deleted modules back into the wheel.
set -eu
mkdir "${1:?Name the folder to make.}"
for name in gnusnode pyproject.toml setup.py MANIFEST.in README.md LICENSE; do
    cp -r "$(dirname "$0")/../$name" "$1"
done
