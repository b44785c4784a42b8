"""Time and peak private memory of `load_model`, beside transformers, on SmolLM2 and on a model ten times as large.

Run it as `python benchmarks/loading.py`, on Linux. The large checkpoint takes 2.7 GB in a temporary folder.
"""

import argparse
import ctypes
import gc
import json
import multiprocessing
import re
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import save_file

from kernproof.reference.loaders import Checkpoint, load_model

LOADERS = ("kernproof", "transformers")


def load(loader: str, folder: Path, dtype: torch.dtype) -> Any:
    """Every page is read once, since a loader that only maps the file has put its work off until the first prompt."""
    if loader == "kernproof":
        model = load_model(folder, dtype=dtype)
    else:
        import transformers

        transformers.logging.disable_progress_bar()
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    for parameter in model.parameters():
        parameter.detach().view(-1)[:: 4096 // parameter.itemsize].max()
    return model


def write_larger(source: Path, folder: Path, times: int) -> None:
    """`times` as many layers and tokens, in shards."""
    config, tensors = json.loads((source / "config.json").read_text()), dict(Checkpoint(source))
    layers, weight_map = config["num_hidden_layers"], {}
    for copy in range(times):
        shard = {}
        for name, tensor in tensors.items():
            if match := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name):
                shard[f"model.layers.{copy * layers + int(match[1])}.{match[2]}"] = tensor
            elif copy == 0:
                shard[name] = tensor.repeat(times, 1) if tensor.dim() == 2 else tensor
        file = f"model-{copy + 1:05}-of-{times:05}.safetensors"
        save_file(shard, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
    config |= {"num_hidden_layers": layers * times, "vocab_size": config["vocab_size"] * times}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def seconds_to_load(folder: Path, dtype: torch.dtype, rounds: int) -> list[list[float]]:
    """In turns, after one round that warms imports and the page cache. Freed memory goes back to the system."""
    samples: dict[str, list[float]] = {loader: [] for loader in LOADERS}
    for _ in range(rounds + 1):
        for loader in LOADERS:
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)
            started = time.perf_counter()
            model = load(loader, folder, dtype)
            samples[loader].append(time.perf_counter() - started)
            del model
    return [seconds[1:] for seconds in samples.values()]


def _load_when_told(pipe: Any, folder: Path, dtype: torch.dtype) -> None:
    import kernproof.reference.models
    import kernproof.reference.ops  # noqa: F401

    pipe.send("ready")
    pipe.recv()
    sizes = [each.nbytes for each in load("kernproof", folder, dtype).parameters()]
    pipe.send((sum(sizes), max(sizes)))


def peak_private_bytes(folder: Path, dtype: torch.dtype) -> tuple[int, int, int]:
    """(The most that a new process's anonymous memory grows, the model's size, its largest tensor's), by polling."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_load_when_told, args=(theirs, folder, dtype))
    child.start()
    theirs.close()
    ours.recv()
    process = psutil.Process(child.pid)

    def private() -> int:
        memory = process.memory_info()
        return memory.rss - memory.shared

    before = peak = private()
    ours.send("go")
    while not ours.poll(0):
        peak = max(peak, private())
    model, largest = ours.recv()
    child.join()
    return peak - before, model, largest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama's folder or hub name")
    parser.add_argument("--dtype", action="append", choices=["bfloat16", "float16", "float32"], help="may be repeated")
    parser.add_argument("--times", type=int, default=10, help="how much larger the second checkpoint is")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--skip", choices=["time", "memory"])
    options = parser.parse_args()
    source = Checkpoint(options.model).folder
    with tempfile.TemporaryDirectory() as larger:
        folders = {1: source}
        if options.times > 1:
            write_larger(source, folders.setdefault(options.times, Path(larger)), options.times)
        for name in options.dtype or ["bfloat16", "float32"]:
            for times, folder in folders.items():
                label, dtype = f"{name} {times}x:", getattr(torch, name)
                if options.skip != "time":
                    samples = seconds_to_load(folder, dtype, options.rounds)
                    for kind, pick in (("median", statistics.median), ("best", min)):
                        ours, theirs = (pick(seconds) for seconds in samples)
                        print(f"{label} {kind} {ours:.3f} s, transformers {theirs:.3f} s ({theirs / ours:.2f}x)")
                if options.skip != "memory":
                    peak, model, largest = (each / 1e6 for each in peak_private_bytes(folder, dtype))
                    print(
                        f"{label} peak {peak:.0f} MB, model {model:.0f} MB, largest tensor {largest:.0f} MB", flush=True
                    )


if __name__ == "__main__":
    main()
