# Checks of the C++ kernels on processors that are not here.

# The folder that holds simde/ (0.8.2 or newer), for `make emulate`.
SIMDE ?= /usr/include

.PHONY: emulate

emulate: build  ## Check the AVX-512 sources on an AVX2 processor
	cmake -S . -B build/emulated -G Ninja -DKERNPROOF_SIMDE=$(abspath $(SIMDE)) \
		-DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python -Dtvm_ffi_DIR=$$($(BIN)/python -m tvm_ffi.config --cmakedir)
	cmake --build build/emulated --parallel $$(nproc)
	KERNPROOF_LIBRARIES=$(CURDIR)/build/emulated $(BIN)/kernproof check --backend cpu-avx512 $(ARGS)
