#!/bin/sh
# Installs gnusnode as a system service on a Debian-like device. Run it as root.
#
#   install.sh                install or upgrade, from the checkout or the bundle that holds it
#   install.sh --key FILE     the same, and join the swarm whose key is in FILE
#   install.sh --uninstall    remove the program; settings, keys, models and the graph stay
#
# Each version gets its own folder, and `current` links to one. An upgrade that does not come up
# healthy goes back to the version before.
set -eu

PREFIX=/opt/gnusnode
STATE=/var/lib/gnusnode
CACHE=/var/cache/gnusnode
UNIT=/etc/systemd/system/gnusnode.service
SOURCE=$(cd "$(dirname "$0")/.." && pwd)
PYTHON=${PYTHON:-python3}

fail() {
    echo "install.sh: $*" >&2
    exit 1
}

build() {
    if [ -d "$SOURCE/wheels" ]; then
        # Debian keeps pip out of python3, so the bundle brings its own.
        "$PYTHON" -m venv --without-pip "$1" &&
            "$1/bin/python" "$(echo "$SOURCE"/wheels/pip-*.whl)/pip" install --quiet \
                --no-index --find-links "$SOURCE/wheels" gnusnode
    else
        PYTHON=$PYTHON "$SOURCE/deploy/build-tools.sh" && "$PYTHON" -m venv "$1" &&
            CMAKE_ARGS=${CMAKE_ARGS:--DLLAVA_BUILD=OFF} "$1/bin/pip" install --quiet \
                --constraint "$SOURCE/constraints.txt" "$SOURCE"
    fi && cp "$SOURCE/systemd/gnusnode.service" "$1"
}

prepare_data() {
    id gnusnode >/dev/null 2>&1 ||
        useradd --system --user-group --home-dir $STATE --shell /usr/sbin/nologin gnusnode
    install -d -o gnusnode -g gnusnode -m 700 $STATE
    install -d -o gnusnode -g gnusnode $CACHE $CACHE/models
    [ -e $STATE/config.toml ] ||
        install -o gnusnode -g gnusnode -m 600 "$SOURCE/deploy/config.example.toml" $STATE/config.toml
    if [ -d "$SOURCE/models" ]; then
        install -C -o gnusnode -g gnusnode -m 644 "$SOURCE"/models/*.gguf "$SOURCE"/models/*.json $CACHE/models
    fi
    if [ -n "$key" ]; then
        [ "$key" -ef /etc/gnusnode/swarm.key ] || install -D -m 600 "$key" /etc/gnusnode/swarm.key
        install -D -m 644 "$SOURCE/systemd/swarm-key.conf" $UNIT.d/swarm-key.conf
    fi
}

# The unit is Type=notify, so a restart succeeds only once the model has run a pass.
activate() {
    ln -sfn "$1" $PREFIX/current && install -m 644 "$1/gnusnode.service" $UNIT &&
        systemctl daemon-reload && systemctl restart gnusnode &&
        $PREFIX/current/bin/gnusnode status --home $STATE >/dev/null
}

uninstall() {
    [ ! -e $UNIT ] || systemctl disable --now --quiet gnusnode
    rm -rf $PREFIX $UNIT /usr/local/bin/gnusnode
    systemctl daemon-reload
    echo "Removed. Its data stays in $STATE, $CACHE and /etc/gnusnode."
    exit
}

[ "$(id -u)" = 0 ] || fail "run it as root."
key=
case "${1:-}" in
    "") ;;
    --key) key=${2:-} && [ -r "$key" ] || fail "--key needs a file that can be read." ;;
    --uninstall) uninstall ;;
    *) fail "unknown option $1. It takes --key FILE or --uninstall." ;;
esac

umask 022
mkdir -p $PREFIX
previous=$(readlink $PREFIX/current || true)
release=$(mktemp -d "$PREFIX/$(date +%Y%m%d).XXXX")
chmod 755 "$release"
build "$release" || {
    rm -rf "$release"
    fail "the build failed. Nothing was changed."
}
prepare_data

if ! activate "$release"; then
    [ -n "$previous" ] || fail "the service did not start. See: journalctl -u gnusnode"
    activate "$previous" || echo "install.sh: the version before does not start either." >&2
    rm -rf "$release"
    fail "the new version failed its health check, so the one before is back. See: journalctl -u gnusnode"
fi
systemctl enable --quiet gnusnode
ln -sfn $PREFIX/current/bin/gnusnode /usr/local/bin/gnusnode
for old in "$PREFIX"/*.*; do
    [ "$old" = "$release" ] || [ "$old" = "$previous" ] || rm -rf "$old"
done
echo "gnusnode is running. To let a user ask it: usermod -aG gnusnode USER"
