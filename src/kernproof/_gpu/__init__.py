"""Our Triton kernels and real GPUs: compiling them for one that is not here, and running them on one that is."""
