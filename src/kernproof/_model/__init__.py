"""`kernproof check --model`: every op call of a real model, judged on its real activations."""
