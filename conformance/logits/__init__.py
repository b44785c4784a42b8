"""The tests of reference/logits."""
