"""CPU quotas are read from cgroup trees made in a temporary folder."""

import math
import os
import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernproof.reference.torch_utils import (
    OMP_NUM_THREADS_SET_BY_LAUNCHER,
    available_cpu_count,
    set_default_torch_num_threads,
    set_torch_threads_for_runtime,
    startup_omp_num_threads,
    threads,
)
from kernproof.reference.torch_utils.cgroups import cpu_quota

QUOTAS = st.none() | st.tuples(st.integers(1000, 2_000_000), st.sampled_from([10_000, 100_000]))


def write(root, files):
    for name, text in files.items():
        path = root / name.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.fsencode(text))


def quota_files(folder, version, quota):
    allowed, period = quota or ("max" if version == 2 else -1, 100_000)
    if version == 2:
        return {f"{folder}/cpu.max": f"{allowed} {period}\n"}
    return {f"{folder}/cpu.cfs_quota_us": f"{allowed}\n", f"{folder}/cpu.cfs_period_us": f"{period}\n"}


def mount_line(version, top, point, controllers="cpu,cpuacct"):
    filesystem = "cgroup2 cgroup2 rw" if version == 2 else f"cgroup cgroup rw,{controllers}"
    top, point = (path.replace("\\", r"\134").replace(" ", r"\040") for path in (top, point))
    return f"37 36 0:33 {top} {point} rw,relatime shared:9 - {filesystem}\n"


@pytest.fixture
def environment(monkeypatch):
    for name in ("OMP_NUM_THREADS", OMP_NUM_THREADS_SET_BY_LAUNCHER):
        monkeypatch.delenv(name, raising=False)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield monkeypatch
    torch.set_num_threads(before)


@settings(derandomize=True, deadline=None)
@given(
    st.sampled_from([1, 2]),
    st.lists(QUOTAS, min_size=1, max_size=4),
    st.sampled_from(["pod", "a b", "cri:containerd", r"user\x2dslice", "\udcff"]),
    st.sampled_from(["/", "/docker/abc", "/my pods"]),
    st.sampled_from([None, "/sys/fs/cgroup/cpu,cpuacct", "/mnt/control groups"]),
)
def test_the_tightest_quota_from_the_group_up_to_the_mount_counts(version, quotas, name, top, point):
    files = {}
    if point is None:
        top, point = "/", "/sys/fs/cgroup" if version == 2 else "/sys/fs/cgroup/cpu"
    else:
        files["proc/self/mountinfo"] = mount_line(1, "/", "/set", "cpuset") + mount_line(version, top, point)
    group = top.rstrip("/") + f"/{name}" * (len(quotas) - 1) or "/"
    own = "0:" if version == 2 else "3:cpu,cpuacct"
    files["proc/self/cgroup"] = f"5:cpuset:/other\n4:name=systemd:/other\n{own}:{group}\n"
    for depth, quota in enumerate(quotas):
        files |= quota_files(point + f"/{name}" * depth, version, quota)
    # A sibling, a child, another controller and the folder above the mount do not bind.
    for decoy in (f"{point}/other", point + f"/{name}" * len(quotas), "/set", str(Path(point).parent)):
        files |= quota_files(decoy, version, (1, 100_000))

    with tempfile.TemporaryDirectory() as root:
        write(Path(root), files)
        assert cpu_quota(Path(root)) == min((quota[0] / quota[1] for quota in quotas if quota), default=math.inf)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("group", ["/", "/docker/not/mounted", "/../outside"])
@pytest.mark.parametrize("top", ["/", "/elsewhere"])
def test_a_quota_at_the_mount_root_counts(tmp_path, version, group, top):
    write(tmp_path, {"proc/self/cgroup": f"{'0:' if version == 2 else '1:cpu'}:{group}\n"})
    write(tmp_path, {"proc/self/mountinfo": mount_line(version, top, "/groups/cpu")})
    write(tmp_path, quota_files("groups/cpu", version, (250_000, 100_000)))
    write(tmp_path, quota_files("groups/outside", version, (1000, 100_000)))
    assert cpu_quota(tmp_path) == 2.5


@pytest.mark.parametrize("cpus", [(2, 3), (3, 2)])
def test_both_versions_count_where_both_are_mounted(tmp_path, cpus):
    write(tmp_path, {"proc/self/cgroup": "1:cpu:/a\n0::/b\n"})
    write(tmp_path, {"proc/self/mountinfo": mount_line(1, "/", "/one") + mount_line(2, "/", "/two")})
    write(tmp_path, quota_files("one/a", 1, (cpus[0], 1)) | quota_files("two/b", 2, (cpus[1], 1)))
    assert cpu_quota(tmp_path) == 2


@pytest.mark.parametrize("text", ["", "max", "5", "5 0", "0 5", "nan 5", "1 2 3", "\udcff"])
def test_a_file_that_makes_no_sense_sets_no_limit(tmp_path, text):
    assert cpu_quota(tmp_path) == math.inf
    write(tmp_path, {"proc/self/cgroup": f"{text}\n0::/a\n", "proc/self/mountinfo": text})
    write(tmp_path, {"sys/fs/cgroup/a/cpu.max": text, "sys/fs/cgroup/cpu.max": "4 1"})
    assert cpu_quota(tmp_path) == 4


@pytest.mark.parametrize(
    ("affinity", "quota", "expected"), [(8, None, 8), (8, (5, 2), 2), (8, (1, 4), 1), (3, (16, 1), 3), (64, (7, 1), 7)]
)
def test_the_count_is_the_affinity_capped_by_the_quota(monkeypatch, tmp_path, affinity, quota, expected):
    write(tmp_path, {"proc/self/cgroup": "0::/\n"} | quota_files("sys/fs/cgroup", 2, quota))
    monkeypatch.setattr(threads, "cpu_quota", partial(cpu_quota, tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(affinity)), raising=False)
    assert available_cpu_count() == startup_omp_num_threads(0) == expected
    for processes in range(1, 10):
        share = startup_omp_num_threads(processes)
        assert share >= 1
        assert share == 1 or share * processes <= expected
        assert (share + 1) * processes > expected


def test_this_machines_count_is_possible():
    assert 1 <= available_cpu_count() <= os.cpu_count()


@pytest.mark.parametrize(
    ("setting", "marked", "expected"), [(None, None, 1), ("", None, 1), ("3", None, 3), ("3", "0", 3), ("3", "1", 1)]
)
def test_serving_takes_one_thread_unless_the_user_chose(environment, setting, marked, expected):
    for name, value in (("OMP_NUM_THREADS", setting), (OMP_NUM_THREADS_SET_BY_LAUNCHER, marked)):
        if value is not None:
            environment.setenv(name, value)
    set_torch_threads_for_runtime()
    assert torch.get_num_threads() == expected


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("setting", "expected"), [(None, 1), ("", 1), ("2", 2), (" 4 ", 4), ("2,1", 2)])
def test_the_default_count_comes_from_the_environment(environment, setting, expected):
    if setting is not None:
        environment.setenv("OMP_NUM_THREADS", setting)
    with set_default_torch_num_threads():
        assert torch.get_num_threads() == expected


@pytest.mark.parametrize("setting", ["many", "0", "-2", "1.5"])
def test_a_bad_count_is_named(environment, setting):
    environment.setenv("OMP_NUM_THREADS", setting)
    with pytest.warns(UserWarning, match=f"OMP_NUM_THREADS='{setting}'"), set_default_torch_num_threads():
        assert torch.get_num_threads() == 1
    with pytest.raises(ValueError, match="at least 1, got 0"), set_default_torch_num_threads(0):
        pass
    assert torch.get_num_threads() == 3
