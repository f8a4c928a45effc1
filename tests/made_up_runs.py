"""Run folders that no run wrote."""

import json
from dataclasses import replace

from tandem.run.fence import Fence
from tandem.run.folder import RunFolder
from tandem.run.journal import Journal
from tests import tiny
from tests.commands import read_lines, write_lines

HOSTILE = '</script><script>document.title = "ran"</script><img src=x onerror="document.title = 1"><!-- $data \x1b[2J'


def make_run(path, num_steps, lr=1e-6):
    """Each step takes 10 s: 6 to generate, 3 to train, 1 to sync. Killed after step 3, it trains that again."""
    folder = RunFolder(path)
    folder.rollouts.mkdir(parents=True)
    times = {"generate_seconds": 6, "train_seconds": 3, "sync_seconds": 1, "step_seconds": 10}
    lines = [{"step": 0, "attempt": 1, "time": 25, "eval/accuracy": 0.25, "eval/seconds": 5}]
    for attempt, began, steps in ((1, 25, range(1, 4)), (2, 1007, range(3, num_steps + 1))):
        for number, step in enumerate(steps, start=1):
            values = {"reward": step / num_steps, "grad_norm": 50 if step == 7 else 1, "loss": float("nan")}
            values |= {f"reward/part{n}": n * step % 17 for n in range(20)} | {f"reward/{HOSTILE}": attempt}
            lines.append({"step": step, "attempt": attempt, "time": began + 10 * number, **times, **values})
    write_lines(folder.metrics, lines)
    attempts = [{"number": 1, "began": 0}, {"number": 2, "began": 1000, "end": HOSTILE}]
    record = {"format": 1, "state": "finished", "step": num_steps, "steps": num_steps, "attempts": attempts}
    folder.record_file.write_text(json.dumps(record))
    (path / "config.yaml").write_text(json.dumps({"model": "qwen", "optimizer": {"lr": lr, "beta1": 0.9}}))
    journal = Journal(Fence.take(folder.rollouts))
    for step in range(1, num_steps + 1, max(1, num_steps // 100)):
        texts = [(HOSTILE, 1.0), (f"of step {step} " + "word " * 2000, 0.0), ("", None)]
        samples = [
            tiny.sample(group, reward=reward, text=text, label=[7]) for group in range(10) for text, reward in texts
        ]
        journal.write(step, samples)
    return folder


def make_agent_run(path, num_steps):
    """Three sources of ten rows, drawn in turn. Row 0 is never solved, row 1 always, and the rest half from step 50."""
    folder, names = make_run(path, num_steps), ("code", "games", "math")
    lines = read_lines(folder.metrics)
    for line in filter(lambda each: "reward" in each, lines):
        line |= {f"source/{name}/{key}": line["reward"] for name in names for key in ("reward", "response_length")}
    write_lines(folder.metrics, lines)
    journal = Journal(Fence.take(folder.rollouts))

    def episode(step, number, place):
        row, source = (step - 1) % 10, names[number]
        solved, text = row == 1 or (row > 1 and step >= 50 and place == 1), f"{source} at step {step} of row {row}"
        call = {"function": {"name": "search", "arguments": {"for": "<b>needle" if place == 0 else "hay"}}}
        messages = [
            {"role": "user", "content": f"Question {row}"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        messages += [{"role": "tool", "content": HOSTILE}, {"role": "assistant", "content": text}]
        fields = {"row": row, "source": source, "messages": messages, "metadata": {HOSTILE: row}, "text": text}
        parts = {"accuracy": float(solved), "<i>style": 0.5}
        return replace(
            tiny.sample(3 * step + number, reward=float(solved), parts=parts, **fields), prompt=f"Question {row}"
        )

    for step in range(1, num_steps + 1):
        journal.write(step, [episode(step, number, place) for number in range(3) for place in (0, 1)])
    return folder
