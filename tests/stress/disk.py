"""The home's disk fills up, and turns read-only: `python -m tests.stress.disk [ROUNDS]`.

The node must go on answering, say so in its status, and save what it learned meanwhile once the
disk is well. The disk is a tmpfs in a mount namespace of its own, which needs no privilege.
Linux will not remount one read-only under an open file, so the node meets that state at a start.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from random import Random

from tests.support.daemons import LOOPBACK, Daemon, eventually
from tests.support.traffic import new_key, prompt

MOST_REQUESTS = 100  # The shard's file may have free pages to use up first.


def mount(disk, options):
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", disk], check=True)


def fill(disk):
    with suppress(OSError), open(disk / "ballast", "wb", buffering=0) as ballast:
        while ballast.write(bytes(4096)):
            pass


def restart(node):
    node.kill()
    node.start()


def endure(node, random, cause, cure):
    for _ in range(MOST_REQUESTS):
        node.chat(prompt(random), max_tokens=12)
        if error := node.status()["vtg"]["fault"]:
            break
    assert error and cause in error, error
    node.chat(prompt(random), max_tokens=12)
    assert node.http.get("/health").status_code == 200
    cure()
    eventually(lambda: not node.status()["vtg"]["fault"])
    before = node.status()
    restart(node)
    after = node.status()
    assert after["peer_id"] == before["peer_id"]
    assert after["vtg"]["edges"] == before["vtg"]["edges"] > 0
    assert not list(node.home.rglob("*.damaged")), node.log
    print(f"ok   {error}: it answered, and then saved all {after['vtg']['edges']} edges")


def one_round(node, random):
    disk = node.home
    fill(disk)
    endure(node, random, "No space", (disk / "ballast").unlink)
    fill(disk)
    restart(node)
    endure(node, random, "No space", (disk / "ballast").unlink)
    node.kill()
    mount(disk, "remount,ro")
    node.start()
    endure(node, random, "Read-only", lambda: mount(disk, "remount,rw"))


def main(rounds=3):
    if "DRILL_NAMESPACE" not in os.environ:
        command = ["unshare", "--map-root-user", "--mount", sys.executable, *sys.orig_argv[1:]]
        os.execvpe("unshare", command, os.environ | {"DRILL_NAMESPACE": "1"})
    with tempfile.TemporaryDirectory() as name:
        folder, random = Path(name), Random(0)
        (disk := folder / "disk").mkdir()
        mount(disk, "size=4m")
        # A socket cannot be made on a read-only disk. The system unit keeps it in /run.
        settings = {"api.socket": folder / "api.sock", "swarm.key_file": new_key(folder)}
        try:
            with Daemon(disk, settings | {"vtg.flush_s": 0.1}, "--listen", LOOPBACK) as node:
                for _ in range(rounds):
                    one_round(node, random)
            assert "Traceback" not in node.log, node.log
        finally:
            subprocess.run(["umount", "--lazy", disk], check=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
