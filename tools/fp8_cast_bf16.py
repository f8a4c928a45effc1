"""Casts a Hugging Face model from block-scaled FP8 to bfloat16, so that it can be trained. It needs no GPU."""

from tandem.system.errors import as_command
from tandem.system.paths import parser_with_folders


def main() -> None:
    parser = parser_with_folders(__doc__, input_fp8_hf_path="the FP8 model", output_bf16_hf_path="the folder to write")
    parser.add_argument("--force", action="store_true", help="replace a model that the output folder holds")
    arguments = parser.parse_args()

    from actors.weights.fp8 import cast_to_bfloat16  # after --help, which shouldn't wait for torch

    cast_to_bfloat16(arguments.input_fp8_hf_path, arguments.output_bf16_hf_path, replace=arguments.force)
    print(f"Wrote {arguments.output_bf16_hf_path}.")


if __name__ == "__main__":
    with as_command():
        main()
