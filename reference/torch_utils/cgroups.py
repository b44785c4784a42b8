"""The CPU quota that Linux control groups put on this process."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cpu_quota(root: Path = Path("/")) -> float:
    """The tightest quota, in CPUs, on this process's cgroup or one above it, v1 or v2; inf if there is none.

    `root` holds proc and sys. A file that is missing or makes no sense sets no limit.
    """
    quota = math.inf
    for membership in _read(root / "proc/self/cgroup").split("\n"):
        if membership.count(":") < 2:
            continue
        _, controllers, group = membership.split(":", 2)
        is_v2 = controllers == ""
        if is_v2 or "cpu" in controllers.split(","):
            for folder in _folders(root, PurePosixPath(group), is_v2):
                quota = min(quota, _quota_in(folder, is_v2))
    return quota


def _folders(root: Path, group: PurePosixPath, is_v2: bool) -> Iterator[Path]:
    """The group's folder and those above it, up to and including the mount point."""
    usual = ("/", "/sys/fs/cgroup" if is_v2 else "/sys/fs/cgroup/cpu")
    mounts = list(_mounts(root, is_v2)) or [usual]
    # A container often mounts only its own group, which then lies at the mount point whatever its path.
    showing = [(point, group.relative_to(top)) for top, point in mounts if group.is_relative_to(top)]
    for point, below in showing or [(mounts[0][1], PurePosixPath())]:
        for level in (below, *below.parents):
            if ".." not in level.parts:
                yield root / point.lstrip("/") / level


def _mounts(root: Path, is_v2: bool) -> Iterator[tuple[str, str]]:
    """The topmost group and the mount point of each mount of the hierarchy that has CPU quotas."""
    for line in _read(root / "proc/self/mountinfo").split("\n"):
        mount, _, filesystem = line.partition(" - ")
        match mount.split(" "), filesystem.split(" "):
            case [_, _, _, top, point, *_], [kind, _, options]:
                if kind == "cgroup2" if is_v2 else kind == "cgroup" and "cpu" in options.split(","):
                    yield _unescape(top), _unescape(point)


def _quota_in(folder: Path, is_v2: bool) -> float:
    names = ["cpu.max"] if is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    try:
        allowed, period = (int(word) for name in names for word in _read(folder / name).split())
    except ValueError:  # v2 writes "max" for no limit, and v1 writes -1
        return math.inf
    return allowed / period if allowed > 0 and period > 0 else math.inf


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
