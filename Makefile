PYTHON ?= python3
BIN := .venv/bin
VLLM_BIN := .venv-vllm/bin

.PHONY: run test test-vllm test-slow test-libraries test-gpu lint setup setup-vllm

run: setup  ## train a small model on this machine; FLAGS="--seed 1" passes flags on
	$(BIN)/python examples/gsm8k_fully_async.py --preset laptop $(FLAGS)

test: setup  ## needs no network once it is set up
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-vllm: setup-vllm  ## the tests that need vLLM, on a CPU build of it
	$(VLLM_BIN)/pytest -m "vllm and not slow"

test-slow: setup setup-vllm test-libraries  ## needs the laptop preset's model in the cache, as `make run` leaves it
	$(BIN)/python -m pip install --quiet "ray[default]" "tinker-cookbook[math-rl]"
	$(BIN)/pytest -m "slow and not (vllm or openenv or verifiers)"
	$(VLLM_BIN)/pytest -m "slow and vllm"
	TRITON_INTERPRET=1 $(VLLM_BIN)/pytest tests/training/test_fused_logprobs.py tests/training/test_tree_attention.py

test-libraries: .venv-openenv/ready .venv-verifiers/ready  ## these two cannot share an environment
	.venv-openenv/bin/pytest -m openenv tests/envs/test_openenv.py
	.venv-verifiers/bin/pytest -m verifiers tests/envs/test_verifiers.py

test-gpu: setup  ## needs a GPU, GSM8K in GSM8K_DIR, and SmolLM2-360M-Instruct in the cache or named by ASYNCRL_TEST_MODEL
	nvidia-smi --list-gpus
	$(BIN)/pytest -m "" -s tests/cluster
	$(BIN)/pytest -m gpu

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/ready
setup-vllm: .venv-vllm/ready

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	scripts/install.sh .venv
	touch $@

.venv-vllm/ready: pyproject.toml
	$(PYTHON) -m venv .venv-vllm
	scripts/install.sh .venv-vllm cpu-vllm
	touch $@

.venv-openenv/ready .venv-verifiers/ready: .venv-%/ready: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	scripts/install.sh .venv-$* $*
	touch $@
