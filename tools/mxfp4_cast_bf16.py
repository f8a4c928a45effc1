"""Casts gpt-oss from MXFP4 to bfloat16. A run does this by itself; a server that you start needs it done first."""

from tandem.system.errors import as_command
from tandem.system.paths import parser_with_folders


def main() -> None:
    arguments = parser_with_folders(__doc__, input_dir="the MXFP4 model", output_dir="the folder to write").parse_args()

    from actors.weights.convert import to_bfloat16  # after --help, which shouldn't wait for torch

    to_bfloat16(arguments.input_dir, arguments.output_dir)
    print(f"Wrote {arguments.output_dir}.")


if __name__ == "__main__":
    with as_command():
        main()
