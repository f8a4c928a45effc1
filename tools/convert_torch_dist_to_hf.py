"""Converts a torch_dist checkpoint of any layout to a Hugging Face folder. `tandem export` runs it."""

import argparse

from tandem.system.errors import as_command
from tandem.system.paths import absolute


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument(
        "--input-dir", type=absolute, required=True, metavar="DIR", help="a checkpoint, or a folder for its newest"
    )
    parser.add_argument("--output-dir", type=absolute, required=True, metavar="DIR", help="the folder to write")
    parser.add_argument(
        "--origin-hf-dir", type=absolute, required=True, metavar="DIR", help="has the config and the tokenizer"
    )
    parser.add_argument("--force", action="store_true", help="replace a model that the output folder holds")
    arguments = parser.parse_args()

    from actors.weights.convert import to_hugging_face  # after --help, which shouldn't wait for torch

    path = to_hugging_face(arguments.input_dir, arguments.output_dir, arguments.origin_hf_dir, replace=arguments.force)
    print(f"Exported {path} to {arguments.output_dir}.")


if __name__ == "__main__":
    with as_command():
        main()
