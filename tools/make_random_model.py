"""Writes a Hugging Face model with random weights. A run with `random_weights` calls it."""

from tandem.system.errors import as_command
from tandem.system.paths import parser_with_folders


def main() -> None:
    parser = parser_with_folders(__doc__, origin_hf_dir="has config and tokenizer", output_dir="the folder to write")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    from actors.weights.random_model import write_random_model  # after --help, which shouldn't wait for torch

    write_random_model(arguments.origin_hf_dir, arguments.output_dir, arguments.seed)


if __name__ == "__main__":
    with as_command():
        main()
