"""Runs clang-tidy on every C++ and CUDA source once, given the CMake build folder and further flags for clang."""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# The sources of a line are checked as one, or parsing torch's headers would take most of the time. They get the
# flags of the first of its targets that exists. CUDA kernels are checked in their host form.
UNITS = [
    ["avx512", "baseline"],
    ["test_sources"],
    ["cuda_on_host_thread"],
    ["regionops"],
    ["core"],
    ["cuda_operators"],
    ["host_runtime"],
]
GCC_ONLY = r" -fsanitize=\S+| -include \S+cmake_pch\S+"


def write_unit(entries: list[dict[str, str]], path: Path, flags: list[str]) -> dict[str, str]:
    """Returns how to compile it."""
    path.write_text("".join(f'#include "{entry["file"]}"\n' for entry in entries))
    command = re.sub(GCC_ONLY, "", entries[0]["command"]).replace(f"-c {entries[0]['file']}", f"-c {path}")
    command += " " + shlex.join(["-Wno-bitwise-instead-of-logical", *flags])
    return {"directory": entries[0]["directory"], "command": command, "file": str(path)}


def main(build: Path, flags: list[str]) -> int:
    by_target: dict[str, list[dict[str, str]]] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        if "cmake_pch" not in entry["file"]:
            by_target.setdefault(re.findall(r"/(\w+)\.dir/", entry["output"])[0], []).append(entry)
    folder = build / "clang-tidy"
    folder.mkdir(exist_ok=True)
    targets = [next(target for target in unit if target in by_target) for unit in UNITS]
    units = [write_unit(by_target[target], folder / f"{target}.cpp", flags) for target in targets]
    (folder / "compile_commands.json").write_text(json.dumps(units))

    def check(source: str) -> bool:
        result = subprocess.run(["clang-tidy", "--quiet", "-p", folder, source], capture_output=True, text=True)
        print(result.stdout, end="")
        return result.returncode == 0

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(pool.map(check, [unit["file"] for unit in units]))
    print(f"clang-tidy: {sum(passed)} of {len(passed)} units are clean")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
