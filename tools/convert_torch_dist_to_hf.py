"""Converts a torch_dist checkpoint of any layout to a Hugging Face folder. `tandem export` runs it."""

import argparse
from functools import partial

from tandem.system.errors import as_command
from tandem.system.paths import absolute


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add_folder = partial(parser.add_argument, type=absolute, required=True, metavar="DIR")
    add_folder("--input-dir", help="a checkpoint, or a folder for its newest")
    add_folder("--output-dir", help="the folder to write")
    add_folder("--origin-hf-dir", help="has the config and the tokenizer")
    parser.add_argument("--force", action="store_true", help="replace a model that the output folder holds")
    arguments = parser.parse_args()

    from actors.weights.convert import to_hugging_face  # after --help, which shouldn't wait for torch

    path = to_hugging_face(arguments.input_dir, arguments.output_dir, arguments.origin_hf_dir, replace=arguments.force)
    print(f"Exported {path} to {arguments.output_dir}.")


if __name__ == "__main__":
    with as_command():
        main()
