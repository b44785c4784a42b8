from types import SimpleNamespace

import pytest
import torch

from kernproof.conformance.layers.samples import smollm2_folder


@pytest.fixture(scope="session")
def smollm2():
    """The model, a padded batch of prompts, and its real logits on the longest of them."""
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2_folder(), padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm2_folder(), dtype=torch.float32)
    prompts = tokenizer(
        ["The cat sat on the mat, and the cat", "The capital of France is"], padding=True, return_tensors="pt"
    )
    ids = prompts.input_ids[0]
    with torch.no_grad():
        logits = model(ids[None]).logits[0]
    return SimpleNamespace(tokenizer=tokenizer, model=model, prompts=prompts, ids=ids.tolist(), logits=logits)
