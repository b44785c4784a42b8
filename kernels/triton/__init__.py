"""Triton kernels. A module lists its launchers, named after their ops, in `__all__`."""
