# `make count` needs only the small environment. `make test` makes the whole one, with PyTorch.
PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
IMAGES ?= out/drawing.png
LEAN := .venv-count
FULL := .venv

.PHONY: count test test-gpu lint

count: $(LEAN)/.ready $(filter out/drawing.png,$(IMAGES))
ifeq ($(IMAGES),out/drawing.png)
	@echo "Counting a drawing of a crowd. For photographs: make count IMAGES=directory" >&2
endif
	@$(LEAN)/bin/headtally count $(INPUTS) --heatmaps out/heatmaps
	@echo "The heat maps are in out/heatmaps." >&2

# One path with spaces in it needs no quotes of its own; several paths are split by the shell.
export IMAGES
INPUTS = $(if $(shell test -e "$(IMAGES)" && echo one),"$$IMAGES",$(IMAGES))

out/drawing.png: | $(LEAN)/.ready
	@mkdir -p out
	@$(LEAN)/bin/python -c "from headtally.media.synthetic import draw_crowd; from PIL import Image; \
		Image.fromarray(draw_crowd(1024, 768)).save('$@')"

# SELECT= runs the slow tests too.
SELECT ?= not slow
test: $(FULL)/.ready
	OMP_NUM_THREADS=1 $(FULL)/bin/python -m pytest -m "$(SELECT)" --numprocesses 2 --dist loadfile

# In the active environment, which has the GPU's packages; see docs/deploy.md.
test-gpu: PYTHON = python3
test-gpu:
	HEADTALLY_GPU=1 $(PYTHON) -m pytest -m gpu tests/gpu

lint: $(FULL)/.ready
	$(FULL)/bin/ruff check
	$(FULL)/bin/ruff format --check
	$(FULL)/bin/mypy
	$(FULL)/bin/lint-imports

$(LEAN)/.ready: pyproject.toml requirements.txt
	$(PYTHON) -m venv $(LEAN)
	$(LEAN)/bin/pip install --quiet --constraint requirements.txt --editable .
	@touch $@

$(FULL)/.ready: pyproject.toml requirements.txt
	$(PYTHON) -m venv $(FULL)
	$(FULL)/bin/pip install --quiet --requirement requirements.txt --editable '.[dev]'
	@touch $@
