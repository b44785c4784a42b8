"""Calibrate on the first half of the tokens, and compare with the original on the second."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernproof.reference.fake_quant import FakeQuantMethod, quantize

WINDOW = 512
ORIGINAL = "original"

Update = Callable[[str, float], None]


@dataclass(frozen=True)
class Cost:
    format: str
    perplexity: float
    divergence: float
    """The mean KL divergence of the next token from the original's, in nats."""
    agreement: float
    """The share of places where the likeliest next token is the original's."""
    layers: dict[str, float]
    """Each linear layer's own error: |its output - the unquantized product of the same input| / |that product|."""

    def worst(self, count: int) -> list[tuple[str, float]]:
        return sorted(self.layers.items(), key=lambda each: -each[1])[:count]


@torch.no_grad()
def measure(model: Any, tokens: Tensor, formats: Sequence[str], update: Update) -> list[Cost]:
    """The original's cost, then each format's. `update` is told what is being done, and how many of those are done."""
    half = len(tokens) // 2
    for_calibration = tokens[:half].split(WINDOW)
    inputs, targets = tokens[half:-1].split(WINDOW), tokens[half + 1 :].split(WINDOW)

    def run(windows: Sequence[Tensor], doing: str, start: float, _model: Any = None) -> list[Tensor]:
        states = []
        for done, window in enumerate(windows):
            update(doing, start + done / len(windows) / 2)
            states.append(model(window, torch.arange(len(window))))
        return states

    original = run(inputs, "running the original", 0)
    costs = [Cost(ORIGINAL, *_compare(model, original, original, targets), {})]
    for step, name in enumerate(formats, start=1):
        update(f"calibrating {name}", step)
        quantize(model, name, partial(run, for_calibration, f"calibrating {name}", step))
        with _layer_errors(model) as sums:
            states = run(inputs, f"measuring {name}", step + 0.5)
        layers = {layer: (error / size) ** 0.5 if size else 0.0 for layer, (error, size) in sums.items()}
        costs.append(Cost(name, *_compare(model, states, original, targets), layers))
    return costs


def _compare(
    model: Any, states: Sequence[Tensor], original: Sequence[Tensor], targets: Sequence[Tensor]
) -> tuple[float, float, float]:
    """Logits are made again from hidden states, since keeping them would take tokens x vocabulary."""
    sums = torch.zeros(3, dtype=torch.float64)
    for ours, theirs, target in zip(states, original, targets, strict=True):
        logprobs = model.compute_logits(ours).float().log_softmax(-1)
        true = logprobs if ours is theirs else model.compute_logits(theirs).float().log_softmax(-1)
        divergence = (true - logprobs).mul_(true.exp()).sum()
        agreed = (logprobs.argmax(-1) == true.argmax(-1)).sum()
        sums += torch.stack([-logprobs.gather(1, target[:, None]).sum(), divergence, agreed])
    loss, divergence, agreement = sums / sum(map(len, targets))
    return loss.exp().item(), divergence.item(), agreement.item()


@contextmanager
def _layer_errors(model: Any) -> Iterator[dict[str, tuple[float, float]]]:
    """By layer, the sums of squares of its error and of its unquantized output."""
    sums: dict[str, tuple[float, float]] = {}

    def note(name: str, layer: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        true = layer.quant_method.quant_method.apply(layer, inputs[0], None if layer.skip_bias_add else layer.bias)
        got = output[0] if isinstance(output, tuple) else output
        error, size = sums.get(name, (0.0, 0.0))
        sums[name] = error + (got - true).square().sum().item(), size + true.square().sum().item()

    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if type(getattr(layer, "quant_method", None)) is FakeQuantMethod:
                hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        yield sums
