"""Loads a model with transformers and saves it as standard safetensors: for .bin files, odd names or a PEFT adapter."""

import argparse
import json
from pathlib import Path

from tandem.system.errors import InputError, as_command
from tandem.system.paths import absolute
from tandem.system.publish import check_vacant, publishing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", help="a folder or a Hub id")
    parser.add_argument("output", type=absolute, help="the folder to write")
    arguments = parser.parse_args()
    check_vacant(arguments.output, replace=False, inputs=[absolute(arguments.model)])

    from transformers import AutoModelForCausalLM, AutoTokenizer  # after --help, which shouldn't wait for torch

    with_tokenizer, adapter = arguments.model, Path(arguments.model) / "adapter_config.json"
    if adapter.exists():
        try:
            from peft import AutoPeftModelForCausalLM
        except ImportError:
            raise InputError("Merging an adapter needs `pip install peft`.") from None
        model = AutoPeftModelForCausalLM.from_pretrained(arguments.model, dtype="auto").merge_and_unload()
        if not adapter.with_name("tokenizer_config.json").exists():
            with_tokenizer = json.loads(adapter.read_text())["base_model_name_or_path"]
    else:
        model, found = AutoModelForCausalLM.from_pretrained(arguments.model, dtype="auto", output_loading_info=True)
        if missing := sorted(found["missing_keys"]):
            raise InputError(f"transformers finds no {missing[0]} in {arguments.model} either, so it would be random.")
    if model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = False
    with publishing(arguments.output) as draft:
        model.save_pretrained(draft)
        AutoTokenizer.from_pretrained(with_tokenizer).save_pretrained(draft)
    print(f"Wrote {arguments.output}.")


if __name__ == "__main__":
    with as_command():
        main()
