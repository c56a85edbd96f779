import os

import pytest

from gnusnode.inference.model.llama.threads import default_threads, usable_memory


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


UNIT = "system.slice/gnusnode.service"


@pytest.mark.parametrize(
    ("groups", "files", "wanted"),
    [
        (f"0::/{UNIT}", {f"{UNIT}/cpu.max": "200000 100000"}, 2),
        (f"0::/{UNIT}", {f"{UNIT}/cpu.max": "max 100000", "system.slice/cpu.max": "30 10"}, 3),
        (f"0::/{UNIT}", {"system.slice/other.service/cpu.max": "100000 100000"}, 8),
        (
            f"4:cpu,cpuacct:/{UNIT}\n3:cpuset:/\n0::/",
            {
                f"cpu,cpuacct/{UNIT}/cpu.cfs_quota_us": 150000,
                f"cpu,cpuacct/{UNIT}/cpu.cfs_period_us": 100000,
                "cpu,cpuacct/cpu.cfs_quota_us": -1,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
            },
            1,
        ),
    ],
)
def test_the_quota_of_a_unit_or_of_its_slice_bounds_the_threads(
    tmp_path, monkeypatch, groups, files, wanted
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    (tmp_path / "groups").write_text(f"{groups}\n")
    for name, contents in files.items():
        (path := tmp_path / "fs/cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{contents}\n")
    assert default_threads(tmp_path, tmp_path / "groups") == wanted


@pytest.mark.parametrize("file", ["memory.max", "memory/system.slice/memory.limit_in_bytes"])
def test_a_containers_limit_bounds_the_memory(tmp_path, file):
    (groups := tmp_path / "groups").write_text(f"4:memory:/{UNIT}\n0::/\n")
    (path := tmp_path / "fs/cgroup" / file).parent.mkdir(parents=True)
    path.write_text("max\n")
    assert usable_memory(tmp_path, groups) > 10**8
    path.write_text("2000000\n")
    assert usable_memory(tmp_path, groups) == 2_000_000
