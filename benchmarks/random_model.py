"""Save a model of a real shape with random weights, for `--model` on a machine that cannot download one."""

import argparse
from pathlib import Path

import torch
from arms import WORDS

from vouchrl.doctor.random_model import SHAPES, save_random_model

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help=f"one of {', '.join(SHAPES)}, or a model in a folder or the Hub's cache")
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    save_random_model(options.shape, options.out, torch.float32, WORDS)
