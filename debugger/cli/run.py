"""Run a model and print its outputs. Without --feed, it gets seeded example inputs."""

import argparse
from typing import Any

import numpy as np

from opstep.cli.options import add_model_arguments
from opstep.runtime.execution.launch import run
from opstep.runtime.values.tensor import describe, wrap


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    for name, value in run(arguments.model, arguments.feed, fetch=arguments.fetch, backend=arguments.backend).items():
        _show(name, value)
    return 0


def _show(name: str, value: Any) -> None:
    if isinstance(value, list) and value:
        for index, item in enumerate(value):
            _show(f"{name}[{index}]", item)
    elif isinstance(value, np.ndarray):
        print(f"{name}: {describe(wrap(value))}\n{np.array2string(value, threshold=200, max_line_width=120)}")
    else:
        print(f"{name}: {value}")
