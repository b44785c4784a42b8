# What is published: the packages, and the parts of the manual that are generated.

.PHONY: wheel installed docs

# The wheel is built from the sdist, which shows that the sdist is whole.
wheel: $(VENV)/.tools  ## Build the sdist and this machine's wheel into dist/
	rm -f dist/kernproof-*
	$(BIN)/python -c "from scikit_build_core.build import build_sdist; build_sdist('dist')"
	CMAKE_BUILD_PARALLEL_LEVEL=$$(nproc) $(BIN)/python -m pip wheel --quiet --no-deps --no-build-isolation \
		--no-cache-dir --wheel-dir dist dist/kernproof-*.tar.gz

installed: build wheel  ## Install the wheel and the last commit elsewhere, and check and time there. OPS=all for all
	OPS="$(OPS)" scripts/installed.sh $(BIN)/python dist/kernproof-*.whl "git+file://$(CURDIR)@$$(git rev-parse HEAD)"

docs: build  ## Write docs/ops.md and docs/images/failure.svg anew
	$(BIN)/python scripts/ops_page.py > docs/ops.md.new && mv docs/ops.md.new docs/ops.md
	$(BIN)/python scripts/failure_picture.py docs/images/failure.svg
