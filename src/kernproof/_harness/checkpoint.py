"""Real weights, read a slab at a time from safetensors files."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from kernproof._errors import UsageError

_DTYPES = {"F32": "f32", "F16": "f16", "BF16": "bf16"}
_INDEX = "model.safetensors.index.json"


class Offline(UsageError):
    """The hub cannot be reached, and its cache lacks the model."""


class Slab(NamedTuple):
    tensor: str
    row: int
    rows: int
    columns: int
    dtype: str


class Checkpoint:
    """The float matrices of a folder, a single file or a hub model. Further axes count as columns."""

    def __init__(self, source: str) -> None:
        from safetensors import SafetensorError, safe_open

        self.source = source
        self._matrices: dict[str, tuple[Path, list[int], str]] = {}
        for path in _files(locate(source)):
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118
                        shape, dtype = file.get_slice(name).get_shape(), file.get_slice(name).get_dtype()
                        if dtype in _DTYPES and len(shape) >= 2 and math.prod(shape):
                            self._matrices[name] = (path, shape, _DTYPES[dtype])
            except (SafetensorError, OSError) as error:
                raise UsageError(f"{path} is truncated, or no safetensors file: {error}") from None
        if not self._matrices:
            raise UsageError(f"{source} holds no float32, float16 or bfloat16 matrix")

    def slabs(self, elements: int, most_rows: int | None) -> Iterator[Slab]:
        for name, (_, (height, *rest), dtype) in self._matrices.items():
            step = max(min(elements // math.prod(rest), most_rows or height), 1)
            yield from (
                Slab(name, row, min(step, height - row), math.prod(rest), dtype) for row in range(0, height, step)
            )

    def read(self, name: str, row: int, rows: int, columns: int) -> torch.Tensor:
        """The corner of the matrix that starts at `row` or, if that is too small, its elements over and over."""
        from safetensors import safe_open

        if name not in self._matrices or row >= self._matrices[name][1][0]:
            raise UsageError(f"{self.source} has no matrix {name!r} with a row {row}")
        path, (height, *rest), _ = self._matrices[name]
        needed = max(rows if columns <= math.prod(rest) else -(-rows * columns // math.prod(rest)), 1)
        with safe_open(path, "pt") as file:
            part = file.get_slice(name)[row : min(row + needed, height)].flatten(1)
        if rows <= part.shape[0] and columns <= part.shape[1]:
            return part[:rows, :columns].clone(memory_format=torch.contiguous_format)
        return part.flatten().repeat(-(-rows * columns // part.numel()))[: rows * columns].view(rows, columns)


def locate(source: str, patterns: tuple[str, ...] = ("*.safetensors", _INDEX)) -> Path:
    """A local path as it is; a hub model's files that match `patterns` are fetched into the hub's cache."""
    path = Path(source).expanduser()
    if source and path.exists():
        return path
    if source.count("/") > 1 or source.startswith((".", "/", "~")) or source.endswith(".safetensors") or not source:
        raise UsageError(f"no such file or folder: {source!r}")

    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(source, allow_patterns=list(patterns)))
    except errors.LocalEntryNotFoundError:
        raise Offline(f"{source} is no folder, is not in the hub's cache, and the hub cannot be reached") from None
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UsageError(f"{source!r} is neither a folder nor a model on the hub ({reason})") from None


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / _INDEX).exists():
        try:
            shards = set(json.loads((path / _INDEX).read_bytes())["weight_map"].values())
            missing = sorted(shard for shard in shards if not (path / shard).is_file())
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OSError) as error:
            raise UsageError(f"{path / _INDEX} is not an index of shards: {error!r}") from None
        if missing:
            raise UsageError(f"{path / _INDEX} lists {missing[0]}, which is missing")
    if not (files := sorted(each for each in path.iterdir() if each.suffix.lower() == ".safetensors")):
        raise UsageError(f"{path} holds no .safetensors file (pickled checkpoints are never opened)")
    return files
