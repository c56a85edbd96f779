"""The js-libp2p program in protocols/js joins a real daemon, and verifies its profile and events.

It needs Node 20 or later, and npm.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.daemons import LOOPBACK, Daemon, eventually
from tests.support.hosts import KEY

PROGRAM = Path(__file__).parents[2] / "protocols" / "js"


def main():
    with tempfile.TemporaryDirectory() as folder:
        program = shutil.copytree(PROGRAM, Path(folder, "js"))
        install = ["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error"]
        subprocess.run(install, cwd=program, check=True)
        (key_file := Path(folder, "swarm.key")).write_text(KEY.hex())
        output = Path(folder, "heard.jsonl")
        node = Daemon(Path(folder, "node"), {"swarm.key_file": key_file}, "--listen", LOOPBACK)
        with node, output.open("w") as sink:
            observer = subprocess.Popen(
                ["node", "observe.js", node.address, key_file], cwd=program, stdout=sink
            )

            def heard(kind):
                assert observer.poll() is None, f"the observer exited\n{node.log}"
                lines = map(json.loads, output.read_text().split("\n")[:-1])
                return next((line for line in lines if line["kind"] == kind), None)

            try:
                profile = eventually(lambda: heard("profile"))
                node.chat("Repeat: one two three four, one two three four, one two three four.")
                events = eventually(lambda: heard("events"))
                status = node.status()
            finally:
                observer.kill()
                observer.wait()
    assert profile["signer"] == events["signer"] == status["peer_id"]
    assert profile["profile"] == status["profile"] and len(status["peers"]) == 1
    print("verified by js-libp2p:", json.dumps(profile), json.dumps(events), sep="\n")


if __name__ == "__main__":
    sys.exit(main())
