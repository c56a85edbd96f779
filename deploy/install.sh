#!/bin/sh
# Installs gnusnode as a system service on a Debian-like device. Run it as root.
#
#   install.sh                install or upgrade, from the checkout or the bundle that holds it
#   install.sh --key FILE     the same, and join the swarm whose key is in FILE
#   install.sh --uninstall    remove the program; settings, keys, models and the graph stay
#
# Each version gets its own folder, and `current` links to one. An upgrade that does not come up
# healthy goes back to the version before, and to the home as that version left it.
set -eu

PREFIX=/opt/gnusnode
STATE=/var/lib/gnusnode
CACHE=/var/cache/gnusnode
BACKUP=$STATE.before-upgrade
UNIT=/etc/systemd/system/gnusnode.service
SOURCE=$(cd "$(dirname "$0")/.." && pwd)
# Not the first on PATH, which may lie under /home or /root, where the service cannot see it.
export PYTHON="${PYTHON:-/usr/bin/python3}"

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
        "$SOURCE/deploy/build-tools.sh" && llama=$("$SOURCE/deploy/llama-wheel.sh") &&
            "$PYTHON" -m venv "$1" && "$SOURCE/deploy/copy-source.sh" "$1/source" &&
            "$1/bin/pip" install --quiet --constraint "$SOURCE/constraints.txt" "$llama" "$1/source" &&
            rm -r "$1/source"
    fi && cp "$SOURCE/systemd/gnusnode.service" "$1"
}

check_key() {
    [ -z "$key" ] || "$1/bin/python" -I -c '
import pathlib, sys
from gnusnode.base import errors
from gnusnode.base import tenants
try:
    tenants.read_key(pathlib.Path(sys.argv[1]))
except errors.GnusError as error:
    sys.exit(str(error))' "$key"
}

# The new version may write a format that the one before would refuse.
back_up() {
    [ -n "$previous" ] || return 0
    systemctl stop gnusnode && rm -rf $BACKUP && cp -a $STATE/. $BACKUP && return
    rm -rf $BACKUP
    systemctl start gnusnode
    return 1
}

go_back() {
    # The folder itself stays, since it may be a mount point.
    systemctl stop gnusnode && find $STATE/ -mindepth 1 -delete && cp -a $BACKUP/. $STATE &&
        rm -rf $BACKUP && activate "$previous"
}

prepare_data() {
    id gnusnode >/dev/null 2>&1 ||
        useradd --system --user-group --home-dir $STATE --shell /usr/sbin/nologin gnusnode || return
    install -d -o gnusnode -g gnusnode -m 700 $STATE || return
    install -d -o gnusnode -g gnusnode $CACHE $CACHE/models || return
    [ -e $STATE/config.toml ] ||
        install -o gnusnode -g gnusnode -m 600 "$SOURCE/deploy/config.example.toml" $STATE/config.toml || return
    chown --no-dereference gnusnode: $STATE/config.toml || return
    if [ -d "$SOURCE/models" ]; then
        install -C -o gnusnode -g gnusnode -m 644 "$SOURCE"/models/*.gguf "$SOURCE"/models/*.json $CACHE/models || return
    fi
    if [ -n "$key" ]; then
        [ "$key" -ef /etc/gnusnode/swarm.key ] || install -D -m 600 "$key" /etc/gnusnode/swarm.key || return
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
if ! { build "$release" && check_key "$release" && back_up; }; then
    rm -rf "$release"
    fail "stopped for the cause above. Nothing was changed."
fi

if ! { prepare_data && activate "$release"; }; then
    [ -n "$previous" ] || fail "the service did not start. See: journalctl -u gnusnode"
    go_back || echo "install.sh: the version before does not start either." >&2
    rm -rf "$release"
    fail "the new version failed its health check, so the one before is back. See: journalctl -u gnusnode"
fi
rm -rf $BACKUP
systemctl enable --quiet gnusnode
ln -sfn $PREFIX/current/bin/gnusnode /usr/local/bin/gnusnode
for old in "$PREFIX"/*.*; do
    [ "$old" = "$release" ] || [ "$old" = "$previous" ] || rm -rf "$old"
done
echo "gnusnode is running. To let a user ask it: usermod -aG gnusnode USER"
