# Each target sets up the virtual environment it needs, so any of them works on a fresh clone.
PYTHON ?= python3
BIN := .venv/bin
# Packages are installed without bytecode, so that only what is imported gets compiled, and once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench figures fingerprint conformance clean
.PHONY: test-stress test-intel-openmp test-oldest test-arm test-install test-torch-samples
.PHONY: test-keras test-libraries test-recipes test-windows lint-workflows

demo: .venv/installed
	$(BIN)/weldnn demo

test: lint
	$(BIN)/pytest --numprocesses auto

lint: .venv/installed-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests of interrupts, memory, the growth of planning and random quantized graphs, at full length.
test-stress: .venv/installed-test
	STRESS=1 $(BIN)/pytest tests/runtime/test_server.py tests/graph/test_large_graphs.py tests/graph/test_linear_passes.py \
		tests/onnx/quantized/test_quantized_graphs.py

# The borrowing of PyTorch's threads, with Intel's OpenMP runtime preloaded. For x86-64.
test-intel-openmp: .venv/installed-test
	$(BIN)/pip install --quiet --no-deps --prefix build/intel intel-openmp
	LD_PRELOAD=$(CURDIR)/build/intel/lib/libiomp5.so $(BIN)/pytest \
		tests/runtime/test_openmp.py tests/torch/test_torch_backend.py -k "openmp or threads"

# The tests, with each dependency at the lower bound that pyproject.toml declares.
test-oldest: .venv-oldest/installed
	.venv-oldest/bin/pytest --numprocesses auto $(ARGS)

# The kernels, the thread pool and exported models on emulated AArch64, and the last on older x86.
# Needs Debian's or Ubuntu's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
# The scenarios that fork are left out: QEMU 7.2 itself aborts when a forked child starts a thread.
ARM_FILES := activations batch_norm bfloat16_layers conv conv_properties disk_cache dot gradient_ops \
	linker quantized_cases quantized_layers reduce reorder runtime server teams winograd_groups
ARM_TESTS := neon or any_address or same_bits_at_any or second_process or test_runtime or test_teams or many_threads \
	or ctrl_c or idle_model or daemon_thread
test-arm: .venv-arm/installed .venv/installed-test
	QEMU=1 $(BIN)/pytest --numprocesses auto tests/exporter/test_other_processors.py
	PYTHONPATH=$(CURDIR)/src .venv-arm/python -m pytest --numprocesses auto \
		$(wildcard $(ARM_FILES:%=tests/*/test_%.py) $(ARM_FILES:%=tests/onnx/*/test_%.py)) \
		-k "($(ARM_TESTS)) and not avx512 and not generic" $(ARGS)

# The tests that need no PyTorch under Wine, and ResNet-18's bits there against those here.
# Needs Debian or Ubuntu on x86-64, and micromamba.
# ONNX Runtime itself crashes under Wine when it throws, so two comparisons with it are left out.
test-windows: .venv/installed .venv-windows/installed
	$(BIN)/python tests/resnet18_bits.py > .venv-windows/linux-bits.txt
	.venv-windows/python tests/resnet18_bits.py > .venv-windows/windows-bits.txt
	diff --strip-trailing-cr .venv-windows/linux-bits.txt .venv-windows/windows-bits.txt
	.venv-windows/python -m pytest --numprocesses auto @tests/portable.txt \
		--deselect "tests/ort/test_ort.py::test_errors_have_onnx_runtimes_classes[onnxruntime]" \
		--deselect tests/ort/test_run_options.py::test_active_adapters_supply_their_inputs $(ARGS)

# Needs micromamba.
lint-workflows: .venv-actionlint/bin/actionlint
	$< .github/workflows/*.yml

# The committed tree, installed from a wheel and from a git URL, runs the demo without a compiler.
test-install:
	PYTHON=$(PYTHON) scripts/check-install

# The PyTorch backend against eager mode, on PyTorch's own samples of its operators.
test-torch-samples: .venv/installed-test
	$(BIN)/pytest --numprocesses auto tests/torch/torch_samples.py

# For example: make bench ARGS="inference --networks resnet18 --threads 1"
bench: .venv/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

# Measures every table of docs/performance.md, rewrites them, and draws the README's chart.
figures: .venv/installed-bench
	mkdir -p build
	$(BIN)/python -m benchmarks full --json build/figures.json
	$(BIN)/python -m benchmarks.harness.page build/figures.json docs/performance.md
	$(BIN)/python -m benchmarks.harness.chart build/figures.json docs/speed.svg

# Shows which kernels and steps differ from a commit's. For example: make fingerprint BASE=main
BASE ?= HEAD
fingerprint: .venv/installed-bench
	$(BIN)/python -m benchmarks.fingerprint $(BASE) $(ARGS)

# weldnn.tf beside TensorFlow's own kernels.
conformance: .venv/installed-test
	$(BIN)/pytest conformance/

# Accelerated models beside plain ones. For example: make test-keras BACKENDS=jax ARGS="-k dropout"
BACKENDS ?= tensorflow jax torch
test-keras: .venv/installed-test
	for backend in $(BACKENDS); do \
		KERAS_BACKEND=$$backend $(BIN)/pytest --numprocesses auto tests/keras/check_*.py $(ARGS) || exit; \
	done

# Libraries that call ONNX Runtime, with and without weldnn.ort. For example: ARGS=rapidocr
test-libraries: .venv-libraries/installed
	.venv-libraries/bin/python conformance/libraries.py $(ARGS)

# Training under four libraries, in eager mode and on weldnn. For example: ARGS=timm
test-recipes: .venv-libraries/installed
	.venv-libraries/bin/python conformance/recipes.py $(ARGS)

clean:
	rm -rf .venv .venv-* build dist src/*.egg-info

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-%: .venv/installed
	$(BIN)/pip install --quiet --no-compile --editable ".[$*]"
	touch $@

.venv-arm/installed: scripts/make-arm-python scripts/unpack-debian-packages
	PYTHON=$(PYTHON) $< $(@D) llvmlite "ml_dtypes!=0.7.0" numpy onnx tqdm \
		hypothesis pytest pytest-xdist
	touch $@

# pip judges markers by the system that it runs on, so it would leave out colorama.
.venv-windows/installed: scripts/make-windows-python scripts/unpack-debian-packages
	PYTHON=$(PYTHON) $< $(@D) click colorama huggingface_hub llvmlite "ml_dtypes!=0.7.0" numpy onnx \
		pillow safetensors tqdm hypothesis matplotlib onnxruntime pytest pytest-xdist
	echo 'Z:$(CURDIR)/src' > $(@D)/conda/Lib/site-packages/weldnn.pth
	touch $@

.venv-actionlint/bin/actionlint:
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-actionlint \
		--override-channels --channel conda-forge actionlint

# The tests' Transformers needs a later huggingface_hub. test-libraries has the oldest.
.venv-oldest/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	sed '/^requires/d; /huggingface_hub/d' $< | grep -oE '[a-z_]+>=[0-9.]+' | sed 's/>=/==/' > $(@D)/bounds.txt
	$(@D)/bin/pip install --quiet --no-compile --requirement $(@D)/bounds.txt --editable ".[test]"
	touch $@

# torchvision needs the build of PyTorch that it was made for, which takes some GB.
# The OpenCV that these ask for needs a desktop's libraries, so the headless one takes its place.
# optimum-onnx needs an older Transformers and huggingface_hub, which pip is slow to find by itself.
.venv-libraries/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --editable . \
		accelerate faster-whisper "huggingface_hub<1" lightning nudenet onnxruntime optimum-onnx \
		piper-tts rapidocr_onnxruntime timm torch==2.14.1 torchvision==0.29.1 "transformers<4.58" \
		ultralytics
	$(@D)/bin/pip uninstall --quiet --yes opencv-python opencv-python-headless
	$(@D)/bin/pip install --quiet --no-compile opencv-python-headless
	touch $@
