"""The arguments that subcommands share."""

import argparse
from pathlib import Path


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a model file, or a folder that holds one")
    parser.add_argument(
        "--feed", type=Path, metavar="FILE", help="an .npz, .npy or .pb file, or a folder of input_N.pb files"
    )
    parser.add_argument(
        "--fetch", action="append", metavar="NAME", help="a variable to compute in place of the outputs"
    )
    parser.add_argument("--backend", default="numpy", help="numpy, cuda, cuda:N, mps, torch:cpu or onnxruntime")
