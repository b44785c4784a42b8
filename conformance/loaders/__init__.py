"""The tests of reference/loaders."""
