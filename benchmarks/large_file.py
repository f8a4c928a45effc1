"""What a million prompts cost until the first batch, beside a thousand."""

import json
import random
import time
from pathlib import Path

import psutil
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet

from benchmarks.peak import PeakMemory
from benchmarks.subject import Subject, scratch_home

WORDS = "she buys seven apples each day and gives half of them to 12 friends who pay $3 so how many are left".split()  # noqa: SIM905
SHAPE = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 320}


def write_files(folder: Path, num_rows: int) -> list[Path]:
    """With questions as long as GSM8K's."""
    generator, lines = random.Random(0), folder / f"{num_rows}.jsonl"
    with lines.open("w") as file:
        for number in range(num_rows):
            row = {"prompt": " ".join(generator.choices(WORDS, k=50)), "label": str(number), "source": "made up"}
            file.write(json.dumps(row) + "\n")
    table = pyarrow.json.read_json(lines)
    pyarrow.parquet.write_table(table, lines.with_suffix(".parquet"))
    pyarrow.csv.write_csv(table, lines.with_suffix(".csv"))
    return [lines.with_suffix(suffix) for suffix in (".jsonl", ".parquet", ".csv")]


def until_first_batch(file: Path, folder: Path) -> tuple[float, float]:
    """Seconds from the command, and peak GiB."""
    settings: dict[str, object] = {"model": "qwen3-0.6B", "random_weights": True, "override": json.dumps(SHAPE)}
    settings |= {"data.train": file, "run.steps": 1, "rollout.max_tokens": 4, "cluster.gpus_per_node": 0}
    run, peak, started = Subject(folder, settings), PeakMemory(), time.monotonic()
    run.start()
    driver = psutil.Process(run.pid)
    while not any(run.folder.rollouts.glob("*.parquet")) and run.running:
        peak.look(driver)
        time.sleep(0.5)
    seconds = time.monotonic() - started
    if run.wait():
        raise run.failure("failed")
    return seconds, peak.gib


def main() -> None:
    with scratch_home() as scratch:
        small = write_files(scratch, 1000)[0]
        until_first_batch(small, scratch / "warm-up")  # It starts the head and makes the model.
        seconds, gib = until_first_batch(small, scratch / "small")
        print(f"A thousand rows take {seconds:.1f} s and {gib:.2f} GiB.\n")
        print("| A million rows | MiB | Seconds more | GiB more |", "|---" * 4 + "|", sep="\n")
        for file in write_files(scratch, 1_000_000):
            own = until_first_batch(file, scratch / f"large-{file.suffix[1:]}")
            print(f"| {file.suffix[1:]} | {file.stat().st_size >> 20} | {own[0] - seconds:.1f} | {own[1] - gib:.2f} |")


if __name__ == "__main__":
    main()
