"""Real weights, a slab at a time, through the loaders' reader."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from kernproof._errors import UsageError
from kernproof._integers import ceil_div

if TYPE_CHECKING:
    from kernproof.reference.loaders import checkpoint

_DTYPES = {"F32": "f32", "F16": "f16", "BF16": "bf16"}
_WITHOUT_OWNER = re.compile(r"\w[\w.-]*(?<!\.safetensors)")  # such as gpt2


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
        self.source = source
        self._matrices = {
            name: (reader, shape, _DTYPES[dtype])
            for reader in _readers(source)
            for name, (shape, dtype) in sorted(reader._headers.items())
            if dtype in _DTYPES and len(shape) >= 2 and 0 not in shape
        }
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
        if name not in self._matrices or row >= self._matrices[name][1][0]:
            raise UsageError(f"{self.source} has no matrix {name!r} with a row {row}")
        reader, (height, *rest), _ = self._matrices[name]
        needed = max(rows if columns <= math.prod(rest) else ceil_div(rows * columns, math.prod(rest)), 1)
        part = reader._rows(name, row, min(row + needed, height)).flatten(1)
        if rows <= part.shape[0] and columns <= part.shape[1]:
            return part[:rows, :columns].clone(memory_format=torch.contiguous_format)
        return part.flatten().repeat(ceil_div(rows * columns, part.numel()))[: rows * columns].view(rows, columns)


def _readers(source: str) -> list["checkpoint.Checkpoint"]:
    """Unlike a model's loader it takes every file of a folder, since any matrix makes a case."""
    from kernproof.reference.loaders import checkpoint, hub  # most runs have no checkpoint

    is_old_hub_name = _WITHOUT_OWNER.fullmatch(source) and not Path(source).exists()
    try:
        path = checkpoint.from_hub(source) if is_old_hub_name else checkpoint.locate(source)
        files = sorted(path.glob("[!.]*.safetensors")) if path.is_dir() else []
        readers = [checkpoint.Checkpoint(path)] if not files or (path / hub.INDEX).exists() else []
        indexed = {file for reader in readers for file in reader.files.values()}
        return readers + [checkpoint.Checkpoint(file) for file in files if file not in indexed]
    except checkpoint.CheckpointError as error:
        is_offline = isinstance(error.__cause__, hub.HubError) and error.__cause__.is_offline
        raise (Offline if is_offline else UsageError)(str(error)) from None
