name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

defaults:
  run:
    shell: bash -el {0} # Activates the environment that holds GCC.

jobs:
  test:
    strategy:
      matrix:
        command: [bash .ci/run, make sanitize]
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with: { environment-name: build, create-args: gxx=16 }
      - run: ${{ matrix.command }}

  wheel:
    strategy:
      matrix:
        include:
          - { runner: ubuntu-24.04, arch: x86_64, platform: linux-64 }
          - { runner: ubuntu-24.04-arm, arch: aarch64, platform: linux-aarch64 }
    runs-on: ${{ matrix.runner }}
    env:
      CUDA_HOME: /tmp/cuda-toolkit/nvidia/cu13
      CMAKE_ARGS: -DREGIONOPS_CUDA=ON
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: build
          create-args: gxx=16 sysroot_${{ matrix.platform }}=2.28 python=3.12 pip
      - name: Install the CUDA compiler
        run: pip install --target /tmp/cuda-toolkit 'cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.5.*'
      - name: Build
        env:
          LDFLAGS: -static-libstdc++ # The oldest systems that torch supports lack GCC 16's.
        run: |
          pip install auditwheel patchelf
          pip wheel --no-deps --wheel-dir raw .
          auditwheel repair --exclude libtorch_cpu.so --exclude libtorch_cuda.so --wheel-dir dist raw/*.whl
      - name: Test beside the oldest and the newest torch
        run: |
          pip install 'torch==2.10.*' dist/*.whl numpy pytest hypothesis
          pytest tests/operators
          pip install --upgrade torch
          pytest tests/operators
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.arch }}
          path: dist/*.whl
