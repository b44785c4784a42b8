# The history of speed, its dashboard, and the comparison of a change with its base. See docs/dashboard.md.

BASE ?= main
TOOLS := $(BIN)/python -m benchmarks.tools
# COMMITS and MACHINE reach the shell in its environment, so whatever they hold stays text.
record = $(TOOLS) record --commits "$${COMMITS-$1}" --machine "$$MACHINE" --

.PHONY: asv dashboard compare report

asv: build $(VENV)/.dev  ## Add the times and peak memory of COMMITS to the history in .asv/
	$(call record,HEAD) $(ARGS)

dashboard: build $(VENV)/.dev  ## Add those of COMMITS that the history lacks, and build .asv/html/
	$(call record,$$(git rev-list --first-parent --reverse --max-count=3 HEAD)) --skip-existing-successful $(ARGS)
	$(TOOLS) publish

compare: build $(VENV)/.dev  ## Fail if the working tree is slower than the commit where it left BASE
	$(TOOLS) compare --base '$(BASE)' $(ARGS)

report: build  ## Put the result files in results/ on one page
	$(BIN)/kernproof report results/*.json --html results/report.html $(ARGS)
