"""Result files."""

import json
import os
import platform
import re
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from kernproof._backends.emulation import emulated_processor
from kernproof._backends.triton import has_gpu
from kernproof._errors import UsageError
from kernproof._harness.results import BenchRow, CheckRow, Row
from kernproof._shard import MAX_SHARDS

FORMAT = 1
MAX_BYTES = 64 << 20

Environment = dict[str, str | int | float | None]


@dataclass
class ShardOf:
    index: int
    count: int
    checks: int
    """Of the whole run."""
    settings: dict[str, str]
    """Equal in the shards of one run."""

    def __post_init__(self) -> None:
        if not 1 <= self.index <= self.count <= MAX_SHARDS:
            raise ValueError(f"there is no shard {self.index}/{self.count}")
        if not 0 <= self.checks <= 2**31:
            raise ValueError(f"checks must be from 0 to 2^31, got {self.checks}")


@dataclass
class Run:
    results: list[Row]
    environment: Environment = field(default_factory=dict)
    shard: ShardOf | None = None

    @property
    def checks(self) -> list[CheckRow]:
        return [row for row in self.results if isinstance(row, CheckRow)]

    @property
    def timings(self) -> list[BenchRow]:
        return [row for row in self.results if isinstance(row, BenchRow)]

    def to_json(self) -> str:
        fields = {name: value for name, value in asdict(self).items() if value is not None}
        return json.dumps({"format": FORMAT, **fields}, indent=1) + "\n"


def this_environment() -> Environment:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.+)", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    versions = {each: _version(each) for each in ("kernproof", "triton", "hypothesis")}
    return {
        "cpu": emulated_processor() or (model[1] if model else platform.machine()),
        "architecture": platform.machine(),
        "instruction_set": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if has_gpu() else None,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **versions,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
    }


def read_run(path: Path) -> Run:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
        document = json.loads(path.read_bytes())
    except RecursionError:
        raise UsageError(f"{path}: it is nested too deeply") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    if not isinstance(document, dict) or not isinstance(document.get("results"), list):
        raise UsageError(f'{path}: expected an object with "format" and a list "results"')
    if document.get("format") != FORMAT:
        raise UsageError(f"{path}: it has format {document.get('format')!r}, and this kernproof reads format {FORMAT}")
    rows = [
        _typed(row, BenchRow if isinstance(row, dict) and "seconds" in row else CheckRow, f"{path}, results[{index}]")
        for index, row in enumerate(document["results"])
    ]
    environment = _typed(document.get("environment", {}), Environment, f"{path}, environment")
    return Run(rows, environment, _typed(document.get("shard"), ShardOf | None, f"{path}, shard"))


def require_writable(path: Path | None) -> None:
    """Before a long run rather than after it."""
    if path is not None and (path.is_dir() or not os.access(path.parent, os.W_OK) or not path.parent.is_dir()):
        raise UsageError(
            f"cannot write {path}: " + ("it is a folder" if path.is_dir() else "its folder is missing or read-only")
        )


def write_whole(path: Path, text: str) -> None:
    """The file is either as it was or complete, however the run ends."""
    data = text.encode(errors="backslashreplace")
    if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
        path.write_bytes(data)
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)


def _typed(value: Any, kind: Any, place: str) -> Any:
    import msgspec

    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UsageError(f"{place}: {error}") from None


def _version(package: str) -> str | None:
    return next((each.version for each in metadata.distributions(name=package)), None)
