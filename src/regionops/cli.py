"""The `regionops` command."""

import argparse
from collections.abc import Sequence

from . import _standins, check
from .bench import command as bench
from .info import describe


def _info(_: argparse.Namespace) -> int:
    own, peers = (
        "\n".join(f"{name + ':':17}{value}" for name, value in facts.items())
        for facts in (describe(), _standins.describe())
    )
    print(f"{own}\n\nregionops.enable() stands in for:\n{peers}")
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="regionops")
    commands = parser.add_subparsers(required=True, dest="command")
    commands.add_parser("info", help="say what is installed and in use").set_defaults(run=_info)
    timing = commands.add_parser("bench", help="time the operators beside their peers and the memory floor")
    bench.add_arguments(timing)
    timing.set_defaults(run=bench.main)
    checking = commands.add_parser("check", help="compare every operator on a device with the CPU")
    checking.add_argument("--device", required=True, help="such as cuda, npu, mps or xpu")
    checking.set_defaults(run=lambda options: check.main(options.device))
    options = parser.parse_args(arguments)
    return options.run(options)
