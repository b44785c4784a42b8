"""The tests of reference/torch_utils."""
