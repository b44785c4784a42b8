"""In the candidate's process, which knows how the kernel is called: turns a case's calls into a script."""

import base64
import re
import textwrap
import zlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from kernproof._errors import UsageError
from kernproof._harness.buffers import Buffers, Outputs
from kernproof._harness.candidates import Candidate
from kernproof._harness.contracts import as_bits
from kernproof._harness.finding import Finding
from kernproof._harness.host import Host, Request
from kernproof._harness.placement import Placed
from kernproof._standalone import prelude
from kernproof._standalone.source import Source
from kernproof.conformance.candidates import find_peer

MARK = "Reproduced"
MAX_BYTES = 16 << 20
_MOST_SPELLED = 256
_SPELLED = (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool)
_ON_A_GPU = """DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
os.environ.setdefault("TRITON_INTERPRET", "1" if DEVICE == "cpu" else "0")"""


class ScriptHost(Host):
    """It writes one script, and calls nothing while it does."""

    def __init__(self, candidate: Candidate) -> None:
        super().__init__(candidate)
        self._source = Source({"kernel", "given", "out", "result", "passed", "DEVICE", "os", "sys", "torch"})
        self._statements: list[str] = []
        self._recorded: Buffers | None = None

    def script(self, calls: list[Request], last: Outputs | None, finding: Finding, case: str) -> str:
        op = calls[0].recipe.op
        kernel = self._kernel(op)
        for request in calls:
            self.fill(request)
            if len(calls) == 1 and _needs_no_guards(self.buffers, request, finding):
                self._record_plainly()
            else:
                self._record(request, is_fenced=finding.kind == "memory" and not finding.write)
            self._call(self.buffers)
            if sum(map(len, self._statements)) > MAX_BYTES:
                raise UsageError(f"a script of this case would be over the limit of {MAX_BYTES >> 20} MiB")
        self._assert(finding, last)
        versions = ", ".join(filter(None, (self.loaded[op].version, f"torch {version('torch')}")))
        about = [f"{op} on {self.candidate.name} ({versions})", finding.what, f"Found by kernproof, as {case}"]
        words = (" ".join(ascii(each)[1:-1].split()) for each in about)
        heading = "\n".join(textwrap.fill(each, 118, initial_indent="# ", subsequent_indent="#   ") for each in words)
        imports = sorted(
            {"import os", "import sys", "import torch", "from math import inf, nan", *self._source.imports}
        )
        device = _ON_A_GPU if self.loaded[op].kernel.declaration.device not in (None, "cpu") else 'DEVICE = "cpu"'
        parts = (heading, "\n".join(imports), device, *self._source.definitions, "\n".join([kernel, *self._statements]))
        return "\n\n".join(parts) + "\n"

    def _kernel(self, op: str) -> str:
        flag, name = self.candidate.flags[:2]
        if peer := find_peer(name, op):
            return f"kernel = {self._source.of(peer.adapter)}()"
        if flag == "--backend":
            return f"from kernproof import ops\nkernel = ops.using({name!r}).{op}"
        file, _, function = name.rpartition(":")
        if flag != "--impl" or hasattr(self.specs[op], "problem"):
            raise UsageError("--script is for a peer, a backend or a function, and not for a mutant or an answer")
        self._source.imports["from importlib import import_module"] = None
        is_file = Path(file).suffix.lower() in (".py", ".so")
        folder, module = (str(Path(file).parent), Path(file).name.partition(".")[0]) if is_file else (".", file)
        loading = f"sys.path.insert(0, {folder!r})\nmodule = import_module({module!r})\n" if file else ""
        if function.startswith("torch.ops."):
            loading = f"torch.ops.load_library({file!r})\n" if file.endswith(".so") else loading
            return f"{loading}kernel = {function}"
        return f"{loading}kernel = module.{function}"

    def _record_plainly(self) -> None:
        buffers = self.buffers
        self._statements.append("given = {}")
        for name in buffers.inputs:
            self._statements.append(f"given[{name!r}] = {self._tensor(buffers.given[name])}.to(DEVICE)")
        outputs = (each.tensor for each in buffers.outputs)
        blanks = (f"torch.zeros({tuple(each.shape)}, dtype={each.dtype}, device=DEVICE)" for each in outputs)
        self._statements.append(f"out = [{', '.join(blanks)}]")

    def _record(self, request: Request, is_fenced: bool) -> None:
        buffers, lines = self.buffers, self._statements
        lines.append("")
        if buffers is not self._recorded:
            lines.append("given, out = {}, []")
            for name, each in buffers.inputs.items():
                lines.append(f"given[{name!r}] = {self._placed(each, request.recipe[f'{name}.layout'], is_fenced)}")
            layout = request.recipe["out.layout"] if buffers.outputs else ""
            lines += [f"out.append({self._placed(each, layout, is_fenced)})" for each in buffers.outputs]
        self._recorded = buffers
        lines.append("for each in (*given.values(), *out):")
        lines.append(f"    {self._source.of(prelude.storage_of)}(each).fill_({buffers.poison})")
        for name in buffers.inputs:
            values = self._tensor(buffers.given[name])
            bits = self._source.of(prelude.bits)
            lines.append(f"{bits}(given[{name!r}])[{self._rows(name)}] = {bits}({values}).to(DEVICE)")
        lines += [f"torch.set_num_threads({request.threads})"] if request.threads else []

    def _call(self, buffers: Buffers) -> None:
        kernel, lines = buffers.kernel, self._statements
        others = {name: each for name, each in (kernel.defaults | buffers.passed).items() if name not in buffers.inputs}
        lines.append(f"passed = given | {others!r}")
        out = "out[0]" if len(buffers.outputs) == 1 else "tuple(out)" if buffers.outputs else "None"
        if self.candidate.flags[0] == "--backend" and not self.candidate.is_peer:
            lines.append(f"result = kernel(**passed{f', out={out}' * bool(buffers.outputs)})")
            return
        if kernel.declaration.pack:
            pack = "kernel.pack" if self.candidate.is_peer else "kernel.kernproof['pack']"
            lines.append(f"passed |= {pack}({{name: passed[name] for name in {kernel.op.weights!r}}})")
        lines += ["passed = kernel.translate(passed)"] if kernel.translate else []
        own = {"out": out} | {
            name: f"out[{index}]" for index, name in enumerate(kernel.op.results[: len(buffers.outputs)])
        }
        spelled = {name: own.get(name, f"passed[{name!r}]") for name in (*kernel.by_position, *kernel.by_name)}
        arguments = [*map(spelled.get, kernel.by_position), *(f"{name}={spelled[name]}" for name in kernel.by_name)]
        lines.append(f"result = kernel({', '.join(map(str, arguments))})")

    def _assert(self, finding: Finding, last: Outputs | None) -> None:
        """A call that raises or crashes needs none."""
        buffers, of, lines = self.buffers, self._source.of, self._statements
        op, message = buffers.spec.op, repr(f"{MARK}: {finding.what}")
        lines.append("results = out or (list(result) if isinstance(result, (tuple, list)) else [result])")
        name, index = finding.element or ("", None)
        if finding.write == "to an input":
            before = self._tensor(buffers.given[name])
            lines.append(f"assert {of(prelude.same)}(given[{name!r}][{self._rows(name)}], {before}), {message}")
        elif finding.kind == "memory":
            lines.append("for each in (*given.values(), *out):")
            lines.append("    if each.untyped_storage().nbytes() <= 2**26:")
            lines.append(f"        assert not {of(prelude.wrote_outside)}(each, {buffers.poison}), {message}")
        elif finding.kind == "result":
            wanted = [(tuple(shape), dtype) for shape, dtype in buffers.wanted]
            lines.append(f"assert [(each.shape, each.dtype) for each in results] == {wanted!r}, {message}")
        elif last:
            seen = {name: (f"results[{index}]", last.results[index]) for index, name in enumerate(op.results)}
            seen |= {name: (f"given[{name!r}][{self._rows(name)}]", each) for name, each in last.mutated.items()}
            if name in seen:
                got, wrong = seen[name]
                seen = {
                    name: (f"{got}.flatten()[{index}]", wrong.flatten()[index]) if index is not None else seen[name]
                }
            recurs = " and ".join(f"{of(prelude.same)}({got}, {self._tensor(wrong)})" for got, wrong in seen.values())
            lines.append(f"assert not ({recurs}), {message}")
        lines.append("print('The failure did not recur.')")

    def _rows(self, name: str) -> str:
        rows = self.buffers.inputs[name].rows
        return "..." if rows is None else repr(rows.tolist())

    def _placed(self, each: Placed, layout: Any, is_fenced: bool) -> str:
        tensor = each.tensor
        options = f", start={256 + tensor.itemsize}" * (layout == "unaligned")
        options += ", fenced=True" * (layout == "fenced" or is_fenced)
        arguments = f"{tuple(tensor.shape)}, {tensor.stride()}, {tensor.dtype}, DEVICE{options}"
        return f"{self._source.of(prelude.placed)}({arguments})"

    def _tensor(self, values: torch.Tensor) -> str:
        if not values.numel():
            return f"torch.empty({tuple(values.shape)}, dtype={values.dtype})"
        if values.numel() > _MOST_SPELLED:
            text = base64.b85encode(zlib.compress(as_bits(values.contiguous()).numpy().tobytes())).decode()
            return f"{self._source.of(prelude.unpacked)}({text!r}, {values.dtype}, {tuple(values.shape)})"
        if values.dtype in _SPELLED:
            return f"torch.tensor({values.tolist()}, dtype={values.dtype})"
        return f"torch.tensor({as_bits(values).tolist()}, dtype={as_bits(values).dtype}).view({values.dtype})"


def _needs_no_guards(buffers: Buffers, request: Request, finding: Finding) -> bool:
    """Poison that is read, or left in a result, shows as NaN or as a huge number."""
    layouts = {request.recipe[name] for name in buffers.spec.layouts} - {"contiguous", "absent"}
    is_ordinary = not layouts and all(each.rows is None for each in buffers.inputs.values())
    shows_poison = re.search(r" is -?(nan|inf|\S+e\+)|never writes", " ".join([finding.what, *finding.causes]))
    return is_ordinary and finding.kind in ("contract", "raised", "result") and not shows_poison
