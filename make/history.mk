# The history of speed, in asv.

.PHONY: asv

asv: build $(VENV)/.dev  ## Add this commit's times to the history in .asv/
	$(BIN)/asv machine --yes
	$(BIN)/asv run --environment existing:$(BIN)/python --set-commit-hash $$(git rev-parse HEAD) $(ARGS)
