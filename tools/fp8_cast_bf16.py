"""Casts a Hugging Face model from block-scaled FP8 to bfloat16, so that it can be trained. It needs no GPU."""

import argparse
from functools import partial

from tandem.system.errors import as_command
from tandem.system.paths import absolute


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add_folder = partial(parser.add_argument, type=absolute, required=True, metavar="DIR")
    add_folder("--input-fp8-hf-path", help="the FP8 model")
    add_folder("--output-bf16-hf-path", help="the folder to write")
    parser.add_argument("--force", action="store_true", help="replace a model that the output folder holds")
    arguments = parser.parse_args()

    from actors.weights.fp8 import cast_to_bfloat16  # after --help, which shouldn't wait for torch

    cast_to_bfloat16(arguments.input_fp8_hf_path, arguments.output_bf16_hf_path, replace=arguments.force)
    print(f"Wrote {arguments.output_bf16_hf_path}.")


if __name__ == "__main__":
    with as_command():
        main()
