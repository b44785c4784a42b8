"""One case's tensors in guarded memory, and calls of a kernel on them."""

import ctypes
import errno
import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch

import kernproof
from kernproof._backends import Kernel
from kernproof._backends.triton import has_gpu
from kernproof._errors import UsageError
from kernproof._harness.allocations import GuardedAllocations
from kernproof._harness.contracts import as_bits
from kernproof._harness.finding import Failed, is_out_of_memory
from kernproof._harness.heap import poisoned_heap
from kernproof._harness.placement import Placed, Sparse, without_gaps
from kernproof._harness.recipe import Recipe
from kernproof._harness.spec import Spec
from kernproof._interpreter import CannotCompile, CannotInterpret, Deadlock, MemoryFault, watch
from kernproof._interpreter.watch import OutOfTime, Race
from kernproof._schema import Result
from kernproof._schema.op import as_tuple
from kernproof._virtual_gpu import calling, tensors

_memcmp = ctypes.CDLL(None).memcmp


class Outputs(NamedTuple):
    """Copies of what a call left."""

    results: Sequence[torch.Tensor]
    mutated: dict[str, torch.Tensor]
    wanted: Sequence[Result]
    """The schema's shapes and dtypes for the results."""
    overwritten: Sequence[str] = ()
    """The results of the call before that have changed since."""
    race: Race | None = None


class Buffers:
    def __init__(self, spec: Spec, kernel: Kernel, recipe: Recipe, arguments: Mapping[str, Any]) -> None:
        self.spec, self.kernel = spec, kernel
        self.guards_allocations = False
        device = torch.device(kernel.declaration.device or "cpu")
        self.is_virtual = device.type == "cuda" and not has_gpu()
        self.device = device = torch.device("cpu") if self.is_virtual else device
        self.inputs = {
            name: Placed(name, value, recipe[f"{name}.layout"], recipe.seed + index, device)
            for index, (name, value) in enumerate(arguments.items())
            if isinstance(value, torch.Tensor | Sparse)
        }
        self.passed = {
            name: self.inputs[name].tensor if name in self.inputs else value for name, value in arguments.items()
        }
        self.wanted = spec.op.bind(kernel.defaults | self.passed)[1]
        self.outputs: list[Placed] = []
        if kernel.takes_out and (recipe["out.layout"] != "absent" or kernel.needs_out):
            for index, (name, (shape, dtype)) in enumerate(zip(spec.op.results, self.wanted, strict=True)):
                blank = torch.empty(shape, dtype=dtype, device="meta")
                self.outputs.append(Placed(name, blank, recipe["out.layout"], recipe.seed + 7 + index, device))
        self.returned: Any = None
        self.graph: Any = None
        self._packed: dict[str, Any] | None = None

    def load(self, arguments: Mapping[str, Any], poison: int, is_new: bool = True) -> None:
        """Put these values, of the same shapes, into the same memory. Only new ones are packed again."""
        self._packed = None if is_new else self._packed
        self.given = values = without_gaps(arguments)
        self.poison = poison
        self.passed |= {name: value for name, value in values.items() if name not in self.inputs}
        for name, placed in self.inputs.items():
            placed.fill(values[name], poison)
        for placed in self.outputs:
            placed.fill(None, poison)

    def pack(self) -> dict[str, Any]:
        if self._packed is None:
            self._packed = self.kernel.pack(self.passed)
        return self._packed

    def bind(self) -> Callable[[], Any]:
        return self.kernel.bind(self.passed | self.pack(), [placed.tensor for placed in self.outputs])

    def run(self, is_capturing: bool = False) -> str | None:
        """Returns where the host would have waited for a GPU, if it did and that is being looked for."""
        regions = [placed.region for placed in (*self.inputs.values(), *self.outputs)]
        with watch.using(regions=regions, poison=self.poison):
            with blamed_on_kernel(), poisoned_heap(self.poison):
                with self.surroundings() as allocations:
                    call = self.bind()
                    tensors.host.wait, tensors.host.is_capturing = None, is_capturing
                    self.returned = call()
                self.synchronize()
            if allocations and (where := allocations.stray_write()):
                raise Failed("memory", where, write="stray")
        return tensors.host.wait

    def surroundings(self) -> AbstractContextManager[GuardedAllocations | None]:
        """On the virtual GPU it is the interpreter that sees an access past a tensor's end."""
        is_followed = self.device.type == "cpu" and "graph_safe" in self.kernel.declaration.properties
        if not self.is_virtual and not is_followed:
            return GuardedAllocations(self.poison) if self.guards_allocations else nullcontext()
        for placed in (*self.inputs.values(), *self.outputs):
            tensors.put(placed.tensor)
        return calling(shows_cuda=self.is_virtual)

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.get_device_module(self.device).synchronize(self.device)

    def results(self) -> list[torch.Tensor]:
        return [placed.read() for placed in self.outputs] or [_copy(each) for each in self._results_returned()]

    def collect(self) -> Outputs:
        """Raises unless all other memory is untouched."""
        results = self.results()
        after = {name: placed.read() for name, placed in self.inputs.items()}
        for placed in (*self.outputs, *self.inputs.values()):
            if where := placed.stray_write():
                raise Failed("memory", where, write="stray")
        mutated = {name: after.pop(name) for name in self.spec.op.mutated if name in after}
        for name, tensor in after.items():
            if not _same_bytes(tensor, self.given[name].contiguous()):
                first = (as_bits(tensor) != as_bits(self.given[name])).nonzero()[0].tolist()
                what, cause = f"changed its input {name}, first at {first}", f"works in place on {name}"
                raise Failed("memory", what, cause, write="to an input", element=(name, None))
        return Outputs(results, mutated, self.wanted)

    def watch_results(self) -> Callable[[], list[str]]:
        """Returns a function that names those of the tensors that the kernel returned which have changed since."""
        # A static scale may come back as the very tensor that was passed.
        ours = {placed.region.storage for placed in self.inputs.values()}
        returned = zip(self.spec.op.results, () if self.outputs else self._results_returned(), strict=False)
        own = [(name, each, _copy(each)) for name, each in returned if each.untyped_storage().data_ptr() not in ours]
        return lambda: [name for name, tensor, before in own if not _same_bytes(_copy(tensor), before)]

    def _results_returned(self) -> Sequence[torch.Tensor]:
        names = self.spec.op.results
        if not names:
            return ()
        results = as_tuple(self.returned)
        if len(results) != len(names) or not all(isinstance(each, torch.Tensor) for each in results):
            found = ", ".join(type(each).__name__ for each in results) or "None"
            raise Failed("result", f"returned ({found}), but {self.spec.name} returns the tensors ({', '.join(names)})")
        for name, result, (shape, _) in zip(names, results, self.wanted, strict=True):
            if result.device.type != self.device.type or result.layout != torch.strided:
                raise Failed("result", f"{name} must be a strided tensor on {self.device}, got one on {result.device}")
            if result.numel() > 2 * math.prod(shape) + 2**24:  # or copying it would look like our own lack of memory
                raise Failed("result", f"{name} must have shape {list(shape)}, got {list(result.shape)}")
            if result.is_quantized:
                raise Failed("result", f"{name} must be a plain tensor, got one of {result.dtype}")
        return results


def require_computed(returned: Any) -> None:
    """A subclass of Tensor can put its work off until it is read."""
    for each in as_tuple(returned):
        is_plain = type(each) in (torch.Tensor, torch.nn.Parameter) or type(each).__module__.startswith("kernproof.")
        if isinstance(each, torch.Tensor) and not is_plain:
            raise Failed("result", f"returned a {type(each).__name__}, and not a plain tensor that holds its values")


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """Plain and contiguous, whatever the class of the original."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    copy.copy_(tensor.detach())
    return copy


def _same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Without torch's functions, which the kernel may have replaced in this process."""
    addresses = (ctypes.c_void_p(each.data_ptr()) for each in (first, second))
    return first.nbytes == second.nbytes and not _memcmp(*addresses, ctypes.c_size_t(first.nbytes))


@contextmanager
def blamed_on_kernel() -> Iterator[None]:
    try:
        yield
    except Failed:
        raise
    except MemoryFault as error:
        raise Failed("memory", str(error)) from None
    except CannotInterpret as error:
        raise Failed("unsupported", f"it needs a GPU, since Triton's interpreter cannot model {error}") from None
    except CannotCompile as error:
        raise Failed("compile", str(error)) from None
    except OutOfTime:
        raise Failed("too slow", "the interpreter has no time for this case") from None
    except Deadlock as error:
        raise Failed("race", str(error)) from None
    except Exception as error:
        if not has_gpu() and (lack := tensors.lack_behind(error)):
            raise Failed("unsupported", f"it needs a GPU, since the virtual one lacks {lack}") from None
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):  # as when a compiler fills its cache
            raise UsageError(f"the disk is full, which is no verdict on the kernel: {explain(error)}") from None
        raise Failed("crash" if is_out_of_memory(error) else "raised", f"raised {explain(error)}") from None


def explain(error: BaseException) -> str:
    """The error, and the deepest line of the user's own code that led to it."""
    ours = str(Path(kernproof.__file__).parent)
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(("<", ours))]
    frames = [each for each in frames if "-packages/" not in each.filename and "/lib/python" not in each.filename]
    place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    message = " ".join(str(error).split())[:500]
    return f"{type(error).__name__}{place}{': ' if message else ''}{message}"
