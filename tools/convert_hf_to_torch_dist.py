"""Converts a Hugging Face checkpoint to Megatron's torch_dist format, which any layout loads. It needs no GPU.

It may run under torchrun. The model's shape comes from its config.json, and any MODEL_ARGS are checked against that.
"""

from tandem.system.errors import as_command
from tandem.system.paths import parser_with_folders


def main() -> None:
    parser = parser_with_folders(__doc__, hf_checkpoint="the Hugging Face model", save="the folder to write")
    arguments, model_args = parser.parse_known_args()

    from actors.weights.convert import to_torch_dist  # after --help, which shouldn't wait for torch

    to_torch_dist(arguments.hf_checkpoint, arguments.save, model_args)


if __name__ == "__main__":
    with as_command():
        main()
