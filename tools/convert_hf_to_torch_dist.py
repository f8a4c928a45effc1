"""Converts a Hugging Face checkpoint to Megatron's torch_dist format, which any layout loads. It needs no GPU.

torchrun --nproc-per-node N convert_hf_to_torch_dist.py --hf-checkpoint DIR --save DIR [MODEL_ARGS]

The model's shape comes from its config.json. MODEL_ARGS, if given, are checked against it.
"""

import argparse
from functools import partial

from tandem.system.errors import as_command
from tandem.system.paths import absolute


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    add_folder = partial(parser.add_argument, type=absolute, required=True, metavar="DIR")
    add_folder("--hf-checkpoint", help="the Hugging Face model's folder")
    add_folder("--save", help="the folder to write")
    arguments, model_args = parser.parse_known_args()

    from actors.weights.convert import to_torch_dist  # after --help, which shouldn't wait for torch

    to_torch_dist(arguments.hf_checkpoint, arguments.save, model_args)


if __name__ == "__main__":
    with as_command():
        main()
