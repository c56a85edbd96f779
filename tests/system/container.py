"""A throwaway copy of this machine, or of another root, under a systemd of its own. It needs root.

Its root is an overlay in memory, and its only network is loopback. It starts none of this machine's
services, and all it leaves outside itself, until it ends, is one cgroup.
"""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support.daemons import eventually

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
NAMESPACES = ["--mount", "--net", "--pid", "--ipc", "--uts", "--cgroup"]
BOOT = r"""
mount -t tmpfs tmpfs "$1" && cd "$1" && mkdir upper work root
mount -t overlay -o lowerdir="$3",upperdir=upper,workdir=work overlay root && cd root
mkdir -p srv/shared && mount --bind -o ro "$2" srv/shared
mount -t proc proc proc && mount --bind -o ro proc/sys proc/sys
mount -t sysfs -o ro sysfs sys && mount -t cgroup2 cgroup2 sys/fs/cgroup
for empty in dev run etc/systemd/system usr/lib/systemd/system-generators \
    usr/lib/systemd/system/*.target.wants; do
    mount -t tmpfs -o mode=755 tmpfs $empty
done
for device in null zero full random urandom tty; do
    touch dev/$device && mount --bind /dev/$device dev/$device
done
mkdir dev/pts dev/shm && mount -t devpts -o newinstance devpts dev/pts && ln -s pts/ptmx dev/ptmx
: > etc/fstab
printf '[Unit]\nWants=basic.target systemd-journald.service\n' > etc/systemd/system/drill.target
mkdir old && pivot_root . old && umount --lazy old
mount --make-rshared /  # only among its own mounts: credentials reach a service this way
beyond=-sys_module,-sys_time,-sys_boot,-sys_rawio,-syslog,-audit_control,-audit_read
exec setpriv --bounding-set=$beyond /lib/systemd/systemd --unit=drill.target
"""


class Container:
    def __init__(self, pid):
        self._pid = pid
        self.root = Path(f"/proc/{pid}/root")

    def attempt(self, script):
        enter = ["nsenter", f"--target={self._pid}", *NAMESPACES[:-1], "--root", "--wd"]
        return subprocess.run(
            [*enter, "sh", "-ec", script],
            env={"PATH": PATH},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )

    def __call__(self, script):
        """A shell script's output. It must succeed."""
        done = self.attempt(script)
        assert not done.returncode, f"{done.stdout}{self.attempt('journalctl -n 40').stdout}"
        return done.stdout.strip()


@contextmanager
def own_cgroup():
    mount = next(each for each in psutil.disk_partitions(all=True) if each.fstype == "cgroup2")
    current = Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip()
    (cgroup := Path(mount.mountpoint + current, f"gnusnode-drill-{os.getpid()}")).mkdir()
    try:
        yield cgroup
    finally:
        eventually(lambda: "populated 0" in (cgroup / "cgroup.events").read_text())
        for folder, _, _ in os.walk(cgroup, topdown=False):
            Path(folder).rmdir()


@contextmanager
def container(shared, root="/"):
    """The folder `shared` is at /srv/shared, read-only."""
    with tempfile.TemporaryDirectory() as scratch, own_cgroup() as cgroup:
        join = ["sh", "-ec", 'echo $$ > "$0"; exec "$@"', cgroup / "cgroup.procs"]
        unshare = ["unshare", *NAMESPACES, "--kill-child", "sh", "-ec", BOOT, "boot"]
        env = {"PATH": PATH, "container": "drill"}
        with subprocess.Popen(
            [*join, *unshare, scratch, shared, root], env=env, start_new_session=True
        ) as outer:

            def booted():
                assert outer.poll() is None, "the container did not boot"
                inits = psutil.Process(outer.pid).children()
                box = inits and inits[0].name() == "systemd" and Container(inits[0].pid)
                return (
                    box and not box.attempt("systemctl is-active drill.target").returncode and box
                )

            try:
                yield eventually(booted)
            finally:
                outer.kill()
