"""What a dotted name says."""

from torch import nn


def maybe_prefix(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def extract_layer_index(layer_name: str, num_attn_module: int = 1) -> int:
    """The one integer in the name. With n > 1 attention modules to a layer, "layers.i.attn.j" gives i * n + j."""
    numbers = [int(part) for part in layer_name.split(".") if part.isascii() and part.isdigit()]
    several = num_attn_module > 1 and "attn" in layer_name
    if len(numbers) == 1:
        return numbers[0]
    if several and len(numbers) == 2:
        return numbers[0] * num_attn_module + numbers[1]
    wanted = "one or two integers" if several else "one integer"
    raise ValueError(f"the layer name {layer_name!r} must hold {wanted}, but holds {len(numbers)}")


def get_layer_index(feature_layer_index: int, num_hidden_layers: int) -> int:
    """How many layers must run to get that hidden state. State 0 is the input, and -1 the output of the last layer."""
    if not -num_hidden_layers - 1 <= feature_layer_index <= num_hidden_layers:
        raise ValueError(f"a model of {num_hidden_layers} layers has no hidden state {feature_layer_index}")
    return feature_layer_index % (num_hidden_layers + 1)


def process_eagle_weight(model: nn.Module, name: str) -> None:
    """Note on a draft model that its checkpoint has its own head or embedding, which the target's must not replace."""
    for part in ("lm_head", "embed_tokens"):
        if part in name:
            setattr(model, f"has_own_{part}", True)
