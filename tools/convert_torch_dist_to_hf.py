"""Converts a torch_dist checkpoint of any layout to a Hugging Face folder. `tandem export` runs it."""

from tandem.system.errors import as_command
from tandem.system.paths import parser_with_folders


def main() -> None:
    inputs = {"input_dir": "a checkpoint, or a folder for its newest", "origin_hf_dir": "has config and tokenizer"}
    parser = parser_with_folders(__doc__, **inputs, output_dir="the folder to write")
    parser.add_argument("--force", action="store_true", help="replace a model that the output folder holds")
    arguments = parser.parse_args()

    from actors.weights.convert import to_hugging_face  # after --help, which shouldn't wait for torch

    path = to_hugging_face(arguments.input_dir, arguments.output_dir, arguments.origin_hf_dir, replace=arguments.force)
    print(f"Exported {path} to {arguments.output_dir}.")


if __name__ == "__main__":
    with as_command():
        main()
