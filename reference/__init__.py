"""The specification, in plain torch. It imports no kernel and no harness."""
