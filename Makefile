PYTHON ?= python3
HATCH := .hatch/tool/bin/hatch

.PHONY: demo devices test hatch

demo devices test: $(HATCH)
	$(HATCH) run $@ $(ARGS)

hatch: $(HATCH)

$(HATCH):
	$(PYTHON) -m venv .hatch/tool
	.hatch/tool/bin/python -m pip install --quiet 'hatch>=1.18,<2'
