"""Dozens of real daemons with no model. Each is forked, so they share their imports and memory."""

import importlib
import multiprocessing
import os
import sys
from contextlib import contextmanager

from gnusnode.cli.main import main
from tests.support.daemons import LOOPBACK, Daemon, gnusnode

_SLOW_IMPORTS = ("gnusnode.cli.app", "gnusnode.node.node", "gnusnode.swarm.p2p.transport")


class _Forked(multiprocessing.get_context("fork").Process):
    """With the methods of `Popen` that `Daemon` uses."""

    def poll(self):
        return self.exitcode

    def wait(self, timeout=None):
        self.join(timeout)
        return self.exitcode


class ForkedDaemon(Daemon):
    def start(self, *, wait=True):
        self.home.mkdir(parents=True, exist_ok=True)
        self.process = _Forked(target=self._run)
        self.process.start()
        return self.wait() if wait else self

    def _run(self):
        log = os.open(self._log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        for descriptor in 1, 2:
            os.dup2(log, descriptor)
        sets = [f"--set={key}={value}" for key, value in self.settings.items()]
        sys.argv = ["gnusnode", "run", "--home", str(self.home), *sets, *self.flags]
        main()


@contextmanager
def forked_fleet(folder, listening, relayed):
    """A relay, devices with a port, and devices with none. The operator's key is in `folder`."""
    for name in _SLOW_IMPORTS:
        importlib.import_module(name)
    gnusnode("swarm", "init", "--home", folder, check=True)
    daemons = []

    def start(name, *flags):
        settings = {"model.name": "none", "swarm.key_file": folder / "swarm.key", "node.name": name}
        daemons.append(ForkedDaemon(folder / name, settings, *flags).start())

    try:
        start("hub", "--listen", LOOPBACK, "--set=swarm.relay=true")
        join = "--bootstrap", daemons[0].address
        for number in range(listening):
            start(f"till-{number}", *join, "--listen", LOOPBACK)
        for number in range(relayed):
            start(f"van-{number}", *join)
        yield daemons
    finally:
        for daemon in daemons:
            daemon.kill()
