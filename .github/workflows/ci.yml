name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: bash .ci/run

  wheel:
    strategy:
      matrix:
        include:
          - { runner: ubuntu-24.04, arch: x86_64 }
          - { runner: ubuntu-24.04-arm, arch: aarch64 }
    runs-on: ${{ matrix.runner }}
    container: quay.io/pypa/manylinux_2_28_${{ matrix.arch }}
    env:
      CUDA_HOME: /tmp/cuda-toolkit/nvidia/cu13
    steps:
      - uses: actions/checkout@v4
      - run: echo /opt/python/cp312-cp312/bin >> "$GITHUB_PATH"
      - name: Install the CUDA compiler
        run: |
          pip install --target /tmp/cuda-toolkit 'cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.*'
          ln -s lib "$CUDA_HOME/lib64"
      - name: Build
        run: |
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
