"""Writes a Hugging Face model with random weights. A run with `random_weights` calls it."""

import argparse
from functools import partial

from tandem.system.errors import as_command
from tandem.system.paths import absolute


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add_folder = partial(parser.add_argument, type=absolute, required=True, metavar="DIR")
    add_folder("--origin-hf-dir", help="has the config and the tokenizer")
    add_folder("--output-dir", help="the folder to write")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    from actors.weights.random_model import write_random_model  # after --help, which shouldn't wait for torch

    write_random_model(arguments.origin_hf_dir, arguments.output_dir, arguments.seed)


if __name__ == "__main__":
    with as_command():
        main()
