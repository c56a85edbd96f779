import os

import pytest

from gnusnode.model.llama.threads import default_threads


@pytest.mark.parametrize(
    ("cpus", "threads_a_core", "quota", "wanted"),
    [
        (4, None, None, 4),
        (4, 2, "max 100000", 2),
        (64, 2, None, 8),
        (64, 1, "250000 100000", 2),
        (64, 1, "50000 100000", 1),
    ],
)
def test_a_pass_takes_one_thread_for_each_core_that_it_may_use(
    tmp_path, monkeypatch, cpus, threads_a_core, quota, wanted
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cpus)))
    files = {"fs/cgroup/cpu.max": quota} if quota else {}
    for cpu in range(cpus if threads_a_core else 0):
        files[f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = cpu // threads_a_core
    for name, contents in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"{contents}\n")
    assert default_threads(tmp_path) == wanted
