# The Triton kernels and real GPUs.

.PHONY: gpu gpu-targets

# It builds and installs nothing, so it takes the host's own Python: $(BIN) is left off the path.
gpu:  ## Check and time the Triton kernels on this host's GPU
	PATH="$${PATH#"$(CURDIR)/$(BIN):"}" PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(PYTHON) -m kernproof._gpu.run $(ARGS)

gpu-targets: build  ## Compile them for four GPUs, and list their registers, spills and shared memory
	$(BIN)/python -m kernproof._gpu.table $(ARGS)
