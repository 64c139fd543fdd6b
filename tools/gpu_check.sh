#!/usr/bin/env bash
# Everything that needs a real GPU. Fails without one.
set -euo pipefail
cd "$(dirname "$0")/.."
export REGIONOPS_TEST_BACKEND=cuda
python=${PYTHON:-python3}
pytest=("$python" -m pytest -p no:cacheprovider)

"$python" -m regionops info
"${pytest[@]}" tests/gpu tests/operators tests/integration/test_{stand_ins,faults_of_the_originals}.py

# Without PyTorch's cache every tensor is an allocation of its own, which memcheck can watch.
if compute-sanitizer "$python" -c 'import torch; torch.ones(1).cuda().sum().item()' > /dev/null 2>&1; then
  for tool in memcheck racecheck; do
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $tool --error-exitcode 1 --kernel-name kns=regionops \
      "${pytest[@]}" tests/operators/test_values.py -k "reference and float32 and (small or c17 or c72 or bins)"
  done
else
  echo "compute-sanitizer: NOT RUN (it is missing, or refuses this device)"
fi

"$python" -m regionops bench --device cuda --peers stock --seconds 0.1
