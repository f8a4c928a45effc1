"""Converts a Hugging Face checkpoint to Megatron's torch_dist format.

torchrun --nproc-per-node N convert_hf_to_torch_dist.py --hf-checkpoint DIR --save DIR [MODEL_ARGS]

The model's shape comes from its config.json. MODEL_ARGS, if given, are held against it.
"""

import argparse
import sys
from pathlib import Path

from tandem.errors import TandemError


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--hf-checkpoint", type=Path, required=True, help="the Hugging Face model's folder")
    parser.add_argument("--save", type=Path, required=True, help="the folder to write")
    arguments, model_args = parser.parse_known_args()

    from actors.trainer.convert import convert  # after --help, which shouldn't wait for Megatron

    try:
        convert(arguments.hf_checkpoint, arguments.save, model_args)
    except TandemError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
