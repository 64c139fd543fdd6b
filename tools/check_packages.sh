#!/usr/bin/env bash
# Builds one wheel through the sdist, and runs the operator suite with it beside the oldest and the newest torch.
# Then installs from a git URL. All of it happens outside the checkout.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
uv=$root/.venv/bin/uv
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

environment() {
  "$uv" venv --quiet --clear --python "$root/.venv/bin/python" env
  "$uv" pip install --quiet --python env "$@"
}

"$uv" build --quiet --python "$root/.venv/bin/python" --out-dir dist "$root"
cp -r "$root/tests" "$root/pyproject.toml" .
for torch in 'torch==2.10.*' torch; do
  environment "$torch" dist/*.whl numpy pytest hypothesis torchvision
  env/bin/regionops info
  env/bin/python -m pytest tests/operators tests/integration/test_faults_of_the_originals.py
done

CMAKE_ARGS=-DREGIONOPS_CUDA=OFF environment numpy "regionops @ git+file://$root"
env/bin/python "$root/examples/pyramid_head.py"
