"""One `Spec` per op. The harness finds every subclass in these modules that sets `name`."""
