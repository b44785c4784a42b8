"""Real weights, read a slab at a time from safetensors files."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from kernproof._errors import UsageError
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
        from safetensors import safe_open

        self.source = source
        self._matrices: dict[str, tuple[Path, list[int], str]] = {}
        for path in _files(source):
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    shape, dtype = file.get_slice(name).get_shape(), file.get_slice(name).get_dtype()
                    if dtype in _DTYPES and len(shape) >= 2 and math.prod(shape):
                        self._matrices[name] = (path, shape, _DTYPES[dtype])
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


def _files(source: str) -> list[Path]:
    """Unlike a model's loader it takes every file of a folder, since any matrix makes a case."""
    is_old_hub_name = _WITHOUT_OWNER.fullmatch(source) and not Path(source).exists()
    try:
        path = checkpoint.from_hub(source) if is_old_hub_name else checkpoint.locate(source)
        files = (
            sorted(each for each in path.iterdir() if each.suffix.lower() == ".safetensors") if path.is_dir() else []
        )
        index = path / checkpoint.INDEX
        is_whole = files and (not index.exists() or all(map(Path.is_file, checkpoint.read_index(index).values())))
        # The loaders' reader names what is wrong with a file or a folder.
        for each in files if is_whole else [path]:
            checkpoint.Checkpoint(each)
        return files or [path]
    except checkpoint.CheckpointError as error:
        from huggingface_hub.errors import LocalEntryNotFoundError

        if isinstance(error.__cause__, LocalEntryNotFoundError):
            raise Offline(f"{source} is no folder, is not in the hub's cache, and the hub cannot be reached") from None
        raise UsageError(str(error)) from None
