BIN := $(CURDIR)/.venv/bin
LOWEST_BIN := $(CURDIR)/.venv-lowest/bin
QUICK := tests/test_marketing.py::test_a_media_mix_predicts_the_weeks_ahead \
	tests/test_marketing.py::test_agrees_with_plain_pymc[spend] \
	tests/data/test_containers.py::test_impute_keeps_the_types_of_columns \
	tests/eliminate/test_hurdles.py::test_a_table_of_days_by_arms_with_dims_and_gaps \
	tests/models/estimators/test_mixed_pca.py::test_ratings_keep_their_order_in_pandas_arrow_dtypes \
	tests/results/test_as_prior.py::test_three_batches_give_the_one_pass_posterior[pymc.dims] \
	tests/plots/test_plot_arms.py tests/results/test_evidence.py tests/updating/test_storage.py
# mypy, import-linter and the API reference see models/ as conjmc.models only when it lies inside the package.
AS_SHIPPED := build/as-shipped

.PHONY: demo test test-lowest test-lowest-quick lint types layers pytest format notebooks lab docs validate benchmark venv as-shipped

demo: venv
	"$(BIN)/python" examples/demo.py

test: lint types layers docs pytest

lint: venv
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .

types: venv as-shipped
	cd $(AS_SHIPPED) && "$(BIN)/mypy" --config-file "$(CURDIR)/pyproject.toml" --package conjmc

layers: venv as-shipped
	cd $(AS_SHIPPED) && "$(BIN)/lint-imports" --no-cache --no-logo "$(CURDIR)/pyproject.toml"

# With a worker on each core, more threads of BLAS only stall.
pytest: venv
	OPENBLAS_NUM_THREADS=1 "$(BIN)/pytest" --numprocesses 2

# The tests on the lowest versions that pyproject.toml declares. TESTS narrows them.
test-lowest: venv
	bash scripts/make-lowest-venv.sh "$(BIN)"
	PATH="$(LOWEST_BIN):$$PATH" pytest --numprocesses 2 $(TESTS)

test-lowest-quick:
	$(MAKE) test-lowest TESTS="$(QUICK)"

format: venv
	"$(BIN)/ruff" check --fix-only .
	"$(BIN)/ruff" format .

# Refresh the stored outputs.
notebooks: venv
	"$(BIN)/python" scripts/run_notebooks.py notebooks/*.ipynb

lab: venv
	"$(BIN)/python" -m pip install --quiet --constraint constraints.txt --editable '.[lab]'
	"$(BIN)/jupyter" lab notebooks

# The manual as a site, in build/site. A warning is an error.
docs: venv as-shipped
	"$(BIN)/mkdocs" build --strict

# Every builder against PyMC's MCMC.
validate: venv
	"$(BIN)/python" scripts/validate_builders.py

# `make benchmark ONLY="import scale"` runs some of them.
benchmark: venv
	"$(BIN)/python" -m benchmarks $(ONLY)

venv:
	@bash scripts/make-venv.sh

as-shipped:
	@rm -rf $(AS_SHIPPED)/conjmc
	@mkdir -p $(AS_SHIPPED)
	@cp -Rp conjmc $(AS_SHIPPED)/conjmc
	@cp -Rp models $(AS_SHIPPED)/conjmc/models
