"""Times writing the report of a made-up run with agents and three sources, and opening it in headless Chromium."""

import argparse
import json
import random
import shutil
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from selenium import webdriver

from benchmarks.timed import print_table
from tandem.report.page import write_report
from tandem.run.fence import Fence
from tandem.run.folder import FORMAT, RunFolder
from tandem.run.journal import Journal
from tandem.sample import Sample

SOURCES, GROUPS, SAMPLES, TURNS, ROWS, METRICS = ("code", "games", "math"), 9, 8, 6, 3000, 60
PAINTED = "const done = arguments[0]; requestAnimationFrame(() => setTimeout(() => done(performance.now())))"
SEARCH = "const at = performance.now(); choose({search: 'word7', batch: 'all batches'}); return performance.now() - at"


def make_run(folder: RunFolder, steps: int) -> None:
    generator, tokens = random.Random(0), np.arange(8, dtype=np.int32)
    text = " ".join(f"word{number}" for number in range(40))
    call = {"role": "assistant", "content": text, "tool_calls": [{"function": {"name": "run", "arguments": text[:80]}}]}
    episode = replace(Sample.of_tokens(tokens, tokens), prompt="The task.", metadata={"tests": text})
    episode = replace(episode, messages=[call, {"role": "tool", "content": text}] * TURNS)
    keys = [
        f"source/{name}/{key}" for name in SOURCES for key in ("reward", "accuracy", "response_length", "truncated")
    ]
    keys += ["reward", "entropy", "loss", "grad_norm", "server_idle", *(f"reward/{n}" for n in range(METRICS - 21))]
    times = {"generate_seconds": 6, "train_seconds": 3, "sync_seconds": 1, "step_seconds": 10, "attempt": 1}
    journal, lines = Journal(Fence.take(folder.rollouts)), []
    for step in range(1, steps + 1):
        lines.append({"step": step, "time": 10 * step, **times, **{key: generator.random() for key in keys}})
        samples = []
        for group in range(step * GROUPS, (step + 1) * GROUPS):
            row, source = group // len(SOURCES) % ROWS, SOURCES[group % len(SOURCES)]
            for reward in (float(generator.random() < row % 11 / 10) for _ in range(SAMPLES)):
                own = {"group": group, "row": row, "source": source, "reward": reward, "parts": {"accuracy": reward}}
                samples.append(replace(episode, **own))  # type: ignore[arg-type]
        journal.write(step, samples)
    folder.metrics.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    record = {"format": FORMAT, "state": "finished", "step": steps, "attempts": [{"number": 1, "began": 0}]}
    folder.record_file.write_text(json.dumps(record))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[100, 10_000])
    options, rows = webdriver.ChromeOptions(), []
    for flag in ("headless=new", "no-sandbox", "window-size=1300,1000", "no-proxy-server"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1")
    for steps in parser.parse_args().steps:
        with tempfile.TemporaryDirectory() as scratch:
            make_run(folder := RunFolder(Path(scratch)), steps)
            started, page, opened = time.perf_counter(), write_report([folder]), []
            written = time.perf_counter() - started
            for _ in range(3):
                with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
                    browser.get(page.as_uri())
                    opened.append((browser.execute_async_script(PAINTED), browser.execute_script(SEARCH)))
            seconds = [f"{statistics.median(each) / 1000:.2f}" for each in zip(*opened, strict=True)]
            rows.append([f"{steps:,}", f"{written:.1f}", f"{page.stat().st_size / 1e6:.1f}", *seconds])
    print_table(["Steps", "Writing, s", "MB", "Opening, s", "A search, s"], rows)


if __name__ == "__main__":
    main()
