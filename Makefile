# Every target sets up what it needs in .venv and build/. Add -j2 to run the parts of `test` side by side.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
BUILD := $(CURDIR)/build/cmake
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
PYTEST := $(BIN)/python -m pytest -p no:cacheprovider
SOURCES := $(shell find csrc src tests examples -type f -not -name '*.pyc') CMakeLists.txt pyproject.toml
CPP := $(filter %.h %.cpp %.cu,$(SOURCES))
FUZZ_CXX ?= clang++-22
FUZZ_SECONDS ?= 1200

export PATH := $(BIN):$(PATH)
unexport MAKEFLAGS  # ninja would look for a job server in it.
unexport PYTHONDONTWRITEBYTECODE  # Every process would compile torch afresh.
export OMP_WAIT_POLICY ?= $(if $(filter test% sanitize lint,$(MAKECMDGOALS)),passive)
ifeq ($(OMP_WAIT_POLICY),)
unexport OMP_WAIT_POLICY
endif

# Python is not instrumented, so a sanitizer's runtime has to be loaded ahead of it.
runtime = $(shell $(CXX) -print-file-name=lib$(1).so)
WITH_GCC_LIBRARY = --gcc-install-dir=$(dir $(shell $(CXX) -print-libgcc-file-name))  # For clang.
UNDER_ASAN = ASAN_OPTIONS=detect_leaks=0$(1) LD_PRELOAD="$(call runtime,asan) $(call runtime,stdc++)"
UNDER_TSAN = OMP_NUM_THREADS=1 TSAN_OPTIONS=halt_on_error=1 setarch -R env LD_PRELOAD=$(call runtime,tsan)
# AddressSanitizer cannot follow their stacks, and trying is slow.
FOR_FIBERS = :detect_stack_use_after_return=0:malloc_context_size=0
ON_HOST = REGIONOPS_TEST_BACKEND=cuda-on-host REGIONOPS_TEST_LIBRARY=$(BUILD)/libcuda_on_host_$(1).so
SANITIZED = $(call UNDER_ASAN,) REGIONOPS_CPU=$(if $(filter x86_64,$(shell uname -m)),avx2,baseline) \
	REGIONOPS_TEST_LIBRARY=$(BUILD)/libsanitized.so

.PHONY: demo test test-cpu test-integration test-portable test-cuda-on-host sanitize test-large \
	test-pretrained test-wheel gpu-check fuzz lint format performance performance-cuda

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(INSTALL) scikit-build-core cmake ninja --requirements pyproject.toml --extra demo
	touch $@

.venv/ready-%: .venv/ready
	$(INSTALL) --requirements pyproject.toml --extra $*
	touch $@
.PRECIOUS: .venv/ready-%

build/installed: .venv/ready $(SOURCES)
	$(INSTALL) --no-build-isolation --no-deps --reinstall . -Cbuild-dir=$(BUILD) -Cinstall.strip=false \
		-Ccmake.define.REGIONOPS_TESTS=ON -Ccmake.define.REGIONOPS_TUNE_ONLY=$(TUNE_ONLY)
	touch $@

build/test-programs: build/installed .venv/ready-test
	cmake --build $(BUILD) --target test_programs
	touch $@

demo: build/installed
	$(BIN)/python examples/demo.py

test: test-cuda-on-host test-integration test-portable test-cpu

test-cpu: build/test-programs
	for set in $$($(BIN)/python tests/instruction_sets.py); do REGIONOPS_CPU=$$set $(PYTEST) tests/operators || exit; done

test-integration: build/test-programs
	$(PYTEST) tests/integration tests/build

test-portable: build/test-programs
	REGIONOPS_TEST_BACKEND=portable $(PYTEST) tests/operators tests/portable

test-cuda-on-host: build/test-programs
	$(call ON_HOST,address) $(call UNDER_ASAN,$(FOR_FIBERS)) $(PYTEST) -s tests/operators tests/cuda_on_host
	$(call ON_HOST,thread) $(UNDER_TSAN) $(PYTEST) -s tests/operators/test_values.py \
		-k "reference and float32 and (small or c17 or busy or bins) and not max_pool"

sanitize: build/installed .venv/ready-test
	cmake --build $(BUILD) --target sanitized
	$(SANITIZED) $(PYTEST) -s tests/operators

test-large: build/test-programs
	$(PYTEST) tests/optional/test_large.py

test-pretrained: build/test-programs .venv/ready-pretrained
	$(PYTEST) tests/optional/test_pretrained.py

test-wheel: .venv/ready
	tools/check_packages.sh

# Uses the Python that it is given, with regionops, torchvision, pytest and Hypothesis installed, and no network.
gpu-check:
	PYTHON=$(PYTHON) tools/gpu_check.sh

fuzz: .venv/ready
	cmake -S . -B build/fuzz -G Ninja -DCMAKE_CXX_COMPILER=$(FUZZ_CXX) -DCMAKE_BUILD_TYPE=None \
		-DCMAKE_CXX_FLAGS=$(WITH_GCC_LIBRARY) \
		-DPython_EXECUTABLE=$(BIN)/python -DREGIONOPS_CUDA=OFF -DREGIONOPS_TESTS=ON -DREGIONOPS_FUZZ=ON
	cmake --build build/fuzz --target fuzz
	mkdir -p build/fuzz/corpus
	cd build/fuzz && REGIONOPS_CPU=avx2 ASAN_OPTIONS=allocator_may_return_null=1:max_allocation_size_mb=1024:detect_leaks=0 \
		./fuzz corpus -max_total_time=$(FUZZ_SECONDS) -max_len=1024 -len_control=0 -timeout=30 \
		-malloc_limit_mb=1000000000 -rss_limit_mb=8192 -print_final_stats=1

lint: build/test-programs .venv/ready-lint
	ruff check
	ruff format --check
	mypy
	clang-format --dry-run --Werror $(CPP)
	$(BIN)/python tools/clang_tidy.py $(BUILD) $(WITH_GCC_LIBRARY)

format: .venv/ready-lint
	clang-format -i $(CPP)
	ruff format
	ruff check --fix

performance: build/installed .venv/ready-bench
	$(BIN)/python tools/performance_page.py cpu

# Like gpu-check, it uses the Python that it is given. That also needs matplotlib.
performance-cuda:
	$(PYTHON) tools/performance_page.py cuda
