PYTHON ?= python3
HATCH := .hatch/tool/bin/hatch

.PHONY: demo test hatch

demo test: $(HATCH)
	$(HATCH) run $@ $(ARGS)

hatch: $(HATCH)

$(HATCH):
	$(PYTHON) -m venv .hatch/tool
	.hatch/tool/bin/python -m pip install --quiet 'hatch>=1.18,<2'
