"""The conformance suite: a spec per op, the tests, wrong and right kernels to test them with, and peers."""
