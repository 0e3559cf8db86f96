PYTHON ?= python3
CONDA ?= micromamba
BIN := .venv/bin
SAMPLES := pad_chains residual_cnn masked_transformer
OUT := build/demo

.PHONY: demo test test-arm test-gpu test-floors lint benchmarks op-coverage onnx-cases target-matrix target-coverage paddle ncnn-library clean

# Build each sample, convert it, run the generated module, and run its check.
demo: .venv/.installed
	@mkdir -p $(OUT)
	@set -e; for name in $(SAMPLES); do \
		echo "== $$name"; \
		$(BIN)/python -W ignore samples/$$name.py $(OUT)/$$name.pt; \
		$(BIN)/unjit convert $(OUT)/$$name.pt -o $(OUT)/$$name; \
		$(BIN)/python samples/run_converted.py $(OUT)/$$name; \
		$(BIN)/python $(OUT)/$$name/check.py $(OUT)/$$name.pt; \
	done
	@echo "Read the results in $(OUT)/*/model.py"

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -rs -n auto --maxprocesses 4

# Run the targets' tests as a phone would: on an emulated ARM processor, and on a GPU that is a software Vulkan driver.
test-arm test-gpu: test-%: .venv/.installed-dev .venv-%/.installed
	UNJIT_DEVICE=$* OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 -m device tests/converter/targets

# Run the tests with the lowest versions that pyproject.toml allows. The test tools and torchvision follow along.
test-floors: .venv-floors/.installed
	OMP_NUM_THREADS=1 .venv-floors/bin/pytest -q -rs -n auto --maxprocesses 4

# mypy needs to see the packages under `unjit`, as they are installed.
lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@mkdir -p .venv/typed/unjit && ln -sf $(addprefix $(CURDIR)/,unjit/__init__.py converter passes) .venv/typed/unjit
	cd .venv/typed && ../bin/mypy --config-file $(CURDIR)/pyproject.toml -p unjit
	$(BIN)/mypy samples

# Reproduce the timed figures in docs/benchmarks.md, and draw its chart.
benchmarks: target-matrix
	$(BIN)/python -W ignore benchmarks/conversion.py --chart docs/conversion.svg
	$(BIN)/python -W ignore benchmarks/onnx_time.py
	$(BIN)/python -W ignore benchmarks/pad_chain.py
	$(BIN)/python -W ignore benchmarks/pad_chain.py --threads 0
	$(BIN)/python -W ignore benchmarks/fast_models.py
	$(BIN)/python -W ignore benchmarks/fast_models.py --threads 0
	$(BIN)/python -W ignore benchmarks/rivals.py
	$(BIN)/python -W ignore benchmarks/int8.py

# Convert all of ONNX's node test cases, which takes minutes.
onnx-cases: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.converter.sources.onnx.node_cases

# Convert every entry of PyTorch's op and layer databases, and print the figures of docs/benchmarks.md.
op-coverage: .venv/.installed-dev
	$(BIN)/python -W ignore -m tests.op_coverage.measure

# Run the networks at full size in every target, and print the figures of docs/benchmarks.md.
target-matrix: .venv/.installed-dev
	$(BIN)/python -W ignore benchmarks/targets.py
	$(BIN)/python -W ignore benchmarks/free_sizes.py
	$(BIN)/python -W ignore benchmarks/shipped.py

# Take every entry of PyTorch's op database to every target, and print the shares of docs/benchmarks.md.
target-coverage: .venv/.installed-dev paddle
	$(BIN)/python -W ignore -m tests.op_coverage.targets

# Paddle-Lite has no wheel for a later Python, and reads garbage with numpy 2.
paddle: .venv-paddle/.installed

.venv-paddle/.installed:
	$(CONDA) create -q -y -p $(CURDIR)/.venv-paddle --override-channels -c conda-forge python=3.10 pip
	.venv-paddle/bin/python -m pip install -q paddlelite==2.13rc0 'numpy<2'
	@touch $@

# ncnn's C++ library, at the version in .venv, for the test that compiles run_ncnn.cpp. It needs cmake and a compiler.
# ncnn has only its plain kernels for the processor that is named here, and those build in a minute.
ncnn-library: .venv-ncnn/.installed

.venv-ncnn/.installed: | .venv/.installed-dev
	rm -rf .venv-ncnn
	@# pip would reject the source archive, whose setup.py takes its version from the calendar.
	$(BIN)/unearth --no-binary --download .venv-ncnn $$($(BIN)/python -m pip freeze | grep ^ncnn==) > /dev/null
	tar xf .venv-ncnn/*.tar.gz -C .venv-ncnn --one-top-level=source --strip-components=1
	cmake -S .venv-ncnn/source -B .venv-ncnn/build -DCMAKE_INSTALL_PREFIX=.venv-ncnn -DCMAKE_INSTALL_LIBDIR=lib \
		-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=xtensa -DCMAKE_BUILD_TYPE=None -DNCNN_OPENMP=OFF \
		$(foreach part,TOOLS EXAMPLES BENCHMARK,-DNCNN_BUILD_$(part)=OFF) --log-level=error
	cmake --build .venv-ncnn/build --parallel $$(nproc) --target install > .venv-ncnn/build.log 2>&1
	@touch $@

# Debian's Python for arm64, with the runtimes at the versions in .venv. It needs mmdebstrap and qemu-user-static.
.venv-arm/.installed: .venv/.installed-dev
	rm -rf .venv-arm
	mmdebstrap --quiet --variant=extract --architectures=arm64 --include=python3.11,libstdc++6,libgomp1 bookworm .venv-arm
	$(BIN)/python -m pip freeze | grep -iE '^(numpy|ncnn|mnn|ai.edge.litert|onnxruntime)==' > .venv-arm/wanted.txt
	$(BIN)/python -m pip install -q --no-deps --only-binary :all: --python-version 3.11 -r .venv-arm/wanted.txt \
		$(foreach minor,17 27 28 34 35,--platform manylinux_2_$(minor)_aarch64) --platform manylinux2014_aarch64 \
		--target .venv-arm/usr/lib/python3/dist-packages
	@# LiteRT and onnxruntime read the processor from this file, and crash on that of the real machine.
	mkdir -p .venv-arm/proc
	for number in $$(seq 0 $$(($$(nproc --all) - 1))); do \
		printf 'processor\t: %s\nFeatures\t: fp asimd fphp asimdhp asimddp\n' $$number; \
		printf 'CPU %s\t: %s\n' implementer 0x41 architecture 8 variant 0x4 part 0xd0b revision 1; echo; \
	done > .venv-arm/proc/cpuinfo
	@touch $@

.venv-floors/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-floors
	.venv-floors/bin/python -m pip install -q -e '.[dev]' \
		$$(sed -n '/^dependencies/,/^dev/p' pyproject.toml | grep -oE '[A-Za-z0-9_-]+>=[0-9.]+' | sed 's/>=/==/')
	@touch $@

.venv-gpu/.installed:
	$(CONDA) create -q -y -p $(CURDIR)/.venv-gpu --override-channels -c conda-forge mesa-lavapipe libvulkan-loader
	@touch $@

clean:
	rm -rf build dist

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev]'
	@touch .venv/.installed $@
