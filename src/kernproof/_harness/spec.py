"""What the harness needs to know of an op: its cases, its contract, and its bytes and flops."""

import math
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, cached_property
from inspect import cleandoc
from typing import Any, Literal, NamedTuple

import torch

from kernproof._errors import UsageError
from kernproof._harness import derived
from kernproof._harness.contracts import exact
from kernproof._harness.draw import Draw
from kernproof._harness.fields import Choice, Field, FloatType, Label, Size, Value
from kernproof._harness.layouts import LAYOUTS
from kernproof._harness.placement import without_gaps
from kernproof._harness.recipe import Recipe, format_settings, parse_settings
from kernproof._harness.served import Model, Workload
from kernproof._harness.spreading import Axis
from kernproof._schema import Call, Op, Result
from kernproof._schema.op import as_tuple
from kernproof._schema.registry import is_registered

FOLLOW_UPS = {
    "nothing": "",
    "again": "depends on the order of its programs, on its stream, on earlier calls or on what its buffers held before",
    "refill": "keeps something from the call before: an answer, a buffer, or a cache keyed by address or shape",
    "threads": "depends on the number of threads",
    "alone": "lets the rows of a batch affect each other",
    "grow": "keeps something from the call before, when only the lengths have changed",
    "weights": "keeps something from the call before, when only one weight or scale has changed",
    "row": "keeps something from the call before, when only one row has changed",
    "options": "keeps something from the call before, when only an option has changed",
    "alternate": "keeps something from a call of another shape",
    "new_thread": "fails on another thread than that of its first call",
    "matmul": "fails after a product of torch's, which may change a thread's state, such as AMX's tile config",
}
"""What can follow a case's first call, and what it means if a failure needs it."""

_TELLING_FOLLOW_UPS = ("refill", "grow", "row", "again", *["nothing"] * 5)
_CALLS = {"nothing": 1, "threads": 3, "grow": 4, "weights": 3, "row": 3, "alternate": 3}
_MAX_WORK = 2**31
_WORK_OF_A_LOOP = 6000


class Traffic(NamedTuple):
    """The least that any kernel must move and compute."""

    bytes: int
    flops: int = 0


@dataclass(frozen=True)
class Case:
    """One finished call, to be judged. All tensors are private, contiguous copies on the CPU."""

    recipe: Recipe
    given: Call
    """Every argument as it was before the call, options at their defaults included."""
    got: Call
    """The results by name, and the mutated arguments as they are now."""
    conventions: Mapping[str, Any]
    properties: tuple[str, ...]


class Spec:
    """An op with its cases and its contract: the object that the harness takes. All of it follows from the schema.

    A subclass overrides what the schema cannot know. One that sets `op` is that op's spec, and its docstring the
    contract.
    """

    op: Op
    fields: Mapping[str, Field]
    """The harness adds a layout for each tensor, `then`, `distinct` and `seed`."""
    fixed: Sequence[str] = ()
    """Cases that run beside the generated ones."""
    large: Sequence[str] = ()
    """More, which cost too much for that. They come first under the time budget, with the benchmarks' shapes."""
    typical: Sequence[str]
    """What an ordinary test with `randn` and `allclose` would run, to compare the suite with."""
    benchmarks: Mapping[str, str]
    """By a short name, which benchmark history is kept under."""
    batched: tuple[str, ...]
    """The arguments whose first axis is the batch, if each row's result is its own."""
    without_sparse: Mapping[str, Any] = {}
    """The arguments of `declare` under which no case has a `Sparse` tensor, which exists only in guarded memory."""
    source = ""
    """What `--op` finds it by, unless that is its name."""
    notes: Sequence[str] = ()
    """What each of its verdicts must say."""
    may_rearrange = True
    """A call stays valid when the rows of a batch or of a weight are repeated or moved."""
    idempotent = False
    """A second call does the same work and changes nothing, so a benchmark need not restore what it mutates."""

    def __init_subclass__(cls) -> None:
        if "op" in vars(cls):
            use_spec(cls.op, cls)

    def __init__(self, op: Op) -> None:
        self.op, self.name = op, op.name
        self._has_own_builder = type(self).build is not Spec.build
        if not hasattr(self, "fields"):
            self.fields = derived.fields(op)
        if not hasattr(self, "batched"):
            self.batched = derived.batched(op)
        if not hasattr(self, "typical"):
            self.typical = (self._sized(8, 2**10),)
        if not hasattr(type(self), "benchmarks"):
            self.benchmarks = {"decode": self._sized(16, 2**20), "prefill": self._sized(2048, 2**20)}

    def __reduce__(self) -> tuple[Any, ...]:
        if is_registered(self.op) and type(self).__module__.startswith("kernproof."):
            return _instance, (type(self), self.op)
        return adopted, (self.by_value,)

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        """The arguments, on the CPU. An option whose field is at its default is left out."""
        return derived.build(self.op, recipe, draw)

    def judge(self, case: Case) -> None:
        """Raise `Violation` unless the call met the op's contract. No bound is guessed: the default is exact."""
        for name, expected in self.expected(case).items():
            exact(name, getattr(case.got, name), expected)

    def expected(self, case: Case) -> dict[str, torch.Tensor]:
        """The reference's results and mutated arguments."""
        given = vars(case.given)
        mutated = {name: given[name].clone() for name in self.op.mutated if given[name] is not None}
        return dict(zip(self.op.results, as_tuple(self.op(**(given | mutated))), strict=True)) | mutated

    def traffic(self, recipe: Recipe) -> Traffic:
        """By default each tensor is read or written once, and a mutated one is both."""
        if self._has_own_builder:
            arguments = without_gaps(self.build(recipe, Draw(recipe.seed)))
        else:
            arguments = derived.build(self.op, recipe, None)
        tensors = [arguments[name] for name in (*self.op.tensors, *self.op.mutated) if name in arguments]
        results = [math.prod(shape) * dtype.itemsize for shape, dtype in self.op.bind(arguments)[1]]
        return Traffic(sum(each.nbytes for each in tensors) + sum(results))

    def arithmetic(self, recipe: Recipe) -> torch.dtype:
        """What its products are of, going by its first tensor. Processors multiply fp8 as bfloat16."""
        dtypes = self.op.tensors[next(iter(self.op.tensors))].dtypes
        if dtypes == (torch.int8,):
            return torch.int8
        return recipe.torch_dtype() if isinstance(self.fields.get("dtype"), FloatType) else torch.bfloat16

    def settle(self, recipe: Recipe) -> Recipe:
        """The nearest recipe whose fields agree with each other. Settling twice changes nothing more."""
        return recipe if self._has_own_builder else derived.settle(self.op, recipe)

    def work(self, recipe: Recipe) -> int:
        """The cost of building and judging, in elements of an elementwise op. Profiles cap it."""
        return math.prod(max(recipe[name], 1) for name in self.sizes)

    def from_weights(self, rows: int, columns: int, dtype: str) -> str | None:
        """The case that uses a checkpoint's matrix through `draw.floats(..., "weights")`, if the op has one."""
        matrix = self.op.tensors[(self.op.weights or self.op.required)[0]].shape
        axes = matrix.split() if isinstance(matrix, str) else []
        takes_weights = "weights" in getattr(self.fields.get("values"), "values", ()) and "dtype" in self.fields
        if not takes_weights or len(axes) != 2 or not self.sizes.keys() >= set(axes):
            return None
        return f"{axes[0]}={rows},{axes[1]}={columns},dtype={dtype},values=weights"

    def accept(self, given: Call, results: Sequence[torch.Tensor], wanted: Sequence[Result]) -> Sequence[torch.Tensor]:
        """Bring results that are right in another shape or dtype into the schema's."""
        return results

    def may_refuse(self, recipe: Recipe) -> bool:
        """Whether raising is a right answer to this case, for a kernel that does not declare `shows_nonfinite`."""
        return False

    def needless(self, recipe: Recipe) -> str | None:
        """What the case has that engines send, but that a kernel may refuse for a narrow pass."""
        return None

    def served(self, model: Model, workload: Workload) -> Iterable[Mapping[str, Value]]:
        """The settings of its calls in one step of that model. By default, activations and weights."""
        names = [name for name, size in self.sizes.items() if not size.option]
        tokens = workload.tokens
        matrices = [(tokens, width) for width in model.widths] + model.linears
        shapes = [*matrices, (tokens, model.heads, model.head_size), *((tokens, *each) for each in model.linears)]
        return [dict(zip(names, shape, strict=True)) for shape in shapes if len(shape) == len(names)]

    def axes(self, recipe: Recipe) -> dict[str, Axis]:
        """By size, the axes along which rows may be repeated or exchanged. By default, the batch."""
        if not self.may_rearrange or not (size := self.batch_size) or not self.rows_are_independent(recipe):
            return {}
        return {size: Axis(dict.fromkeys((*self.batched, *self.op.results), 0))}

    def shortest(self, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor | int]:
        """The arguments that hold sequences' lengths, each with the least that it could hold instead."""
        return {}

    def shortening(self, only: Mapping[str, tuple[str, ...]]) -> Literal["each", "together", "never"]:
        """How those lengths may shrink, for a kernel that declares `only`."""
        return "each"

    def other_options(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Other values of options that were given, under which the same tensors make a valid call with equal shapes."""
        return {}

    def follow_up(self, case: Case, call: Callable[..., Case]) -> None:
        """What the contract asks of several calls. `call(**changes)` makes another."""

    def calls(self, recipe: Recipe) -> int:
        """About how many the case makes."""
        return _CALLS.get(recipe.then, 2)

    def loops(self, recipe: Recipe) -> int:
        """The sequences or experts that a kernel in torch would take one by one."""
        return 0

    def cost(self, recipe: Recipe) -> int:
        """The time of all its calls, in units of `work`."""
        return (self.work(recipe) + _WORK_OF_A_LOOP * self.loops(recipe)) * self.calls(recipe)

    def rows_are_independent(self, recipe: Recipe) -> bool:
        return bool(self.batched)

    def probes(self, recipes: Sequence[Recipe]) -> list[Recipe] | None:
        """Those of a run's cases on which a bound that no person derived must show its worth. None for any other."""
        return None

    def doubt(self, recipes: Sequence[Recipe], conventions: Mapping[str, Any]) -> str | None:
        """Why a pass would mean too little, going by the probes."""
        return None

    def options(self, recipe: Recipe, *names: str) -> dict[str, Any]:
        """For `build`: those of these fields that are not at their defaults."""
        return {name: recipe[name] for name in names if recipe[name] != self.fields[name].default}

    @property
    def contract(self) -> str:
        """What `judge` asks, in words: the docstrings of the family and then of the op."""
        family = type(self).__mro__[: type(self).__mro__.index(Spec)]
        return "\n\n".join(cleandoc(each.__doc__) for each in reversed(family) if each.__doc__) or "Exact."

    @property
    def reference_code(self) -> tuple[str, str]:
        """The file and the name of the function that a strict check does not let a candidate call."""
        return self.op.formula.__code__.co_filename, self.op.formula.__code__.co_name

    @property
    def restored(self) -> tuple[str, ...]:
        return () if self.idempotent else self.op.mutated

    @cached_property
    def sizes(self) -> dict[str, Size]:
        return {name: field for name, field in self.fields.items() if isinstance(field, Size)}

    @cached_property
    def plain(self) -> Recipe:
        """With every field at its default, and not settled."""
        return parse_settings(self.name, "", self.all_fields)

    @cached_property
    def smallest(self) -> Recipe:
        """The same with no size below its least."""
        return self.plain.but(**{name: max(size.least, size.default) for name, size in self.sizes.items()})

    @cached_property
    def batch_size(self) -> str | None:
        """The name of the size that the batched arguments start with."""
        shape = self.op.tensors[self.batched[-1]].shape if self.batched else None
        name = shape.split()[0] if isinstance(shape, str) and "|" not in shape else derived.batch_axis(self.op)
        return name if name in self.sizes else None

    @cached_property
    def layouts(self) -> dict[str, str]:
        """Each layout field, and the argument that it places."""
        return {f"{name}.layout": name for name in (*self.op.tensors, *(["out"] if self.op.results else []))}

    @cached_property
    def all_fields(self) -> dict[str, Field]:
        layouts = {name: Choice(*LAYOUTS, *(["absent"] if of == "out" else [])) for name, of in self.layouts.items()}
        labels = {"seed": Label(0), "tensor": Label(""), "row": Label(0)}
        then = [name for name in FOLLOW_UPS if name != "grow" or type(self).shortest is not Spec.shortest]
        then = [name for name in then if name != "weights" or (self.op.weights and self.may_rearrange)]
        then = [name for name in then if name != "options" or type(self).other_options is not Spec.other_options]
        ways = {
            "then": Choice(*then, telling=[name for name in _TELLING_FOLLOW_UPS if name in then]),
            "distinct": Choice("all", "few", rare=True),
        }
        return {**self.fields, **layouts, **ways, **labels}

    def empty_sizes(self, recipe: Recipe) -> list[str]:
        return [name for name, size in self.sizes.items() if recipe[name] == 0 < size.default]

    def parse(self, settings: str) -> Recipe:
        recipe = self.settle(parse_settings(self.name, settings, self.all_fields))
        if self.work(recipe) > _MAX_WORK:
            raise UsageError(f"this case has about {self.work(recipe):,} elements; the limit is {_MAX_WORK:,}")
        return recipe

    def line(self, recipe: Recipe) -> str:
        always = {name: each for name, each in self.fields.items() if isinstance(each, Size | FloatType)}
        return f"{self.name}:{format_settings(recipe, self.all_fields, always)}"

    def _sized(self, rows: int, elements: int) -> str:
        """A case with this batch, whose other sizes come to at most `elements`."""
        batch = derived.batch_axis(self.op)
        width = 2 ** min(int(math.log2(elements)) // max(len(self.sizes.keys() - {batch}), 1), 12)
        sizes = {name: min(rows if name == batch else width, size.largest) for name, size in self.sizes.items()}
        return ",".join(f"{name}={size}" for name, size in sizes.items())

    @cached_property
    def by_value(self) -> bytes:
        """Somebody's own op. Its module may also hold the candidate, so the judge must not import it."""
        import cloudpickle

        names = {self.op.formula.__module__, type(self).__module__} - cloudpickle.list_registry_pickle_by_value()
        modules = [sys.modules[name] for name in names & sys.modules.keys() if not name.startswith("kernproof.")]
        with ExitStack() as stack:
            for module in modules:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
            try:
                return cloudpickle.dumps((type(self), self.op))
            except (pickle.PicklingError, TypeError) as error:
                raise UsageError(f"{self.name} cannot be sent to the judge's process: {error}") from None


_SPEC_CLASSES: dict[Op, Any] = {}


def use_spec(op: Op, spec: type[Spec]) -> None:
    _SPEC_CLASSES[op] = spec


def spec_for(op: Op) -> Spec:
    """The op's own spec, if one has been defined, or else the default."""
    return _instance(_SPEC_CLASSES.get(op, Spec), op)


@cache
def _instance(spec: type[Spec], op: Op) -> Spec:
    return spec(op)


@cache
def adopted(by_value: bytes) -> Spec:
    """A spec from another of our processes."""
    spec, op = pickle.loads(by_value)
    use_spec(op, spec)
    return _instance(spec, op)
