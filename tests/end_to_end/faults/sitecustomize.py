"""Makes every Python process of a run obey the files in the folder $FAULTS, so that the product needs no test hooks.

A gate, such as `push-3`, holds the first process that comes to it. That one renames it to `push-3.reached`, and waits
until the file is gone. `push` alone does so at any step. A fault, such as `nan-3`, acts for as long as its file exists.
"""

import base64
import importlib.machinery
import os
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

FOLDER = Path(os.environ.get("FAULTS", os.devnull))
step = 0
counts = Counter()


def run_dir():
    return Path((FOLDER / "run-dir").read_text())


def gate(name):
    for each in (name, name.rpartition("-")[0]):
        with suppress(OSError):
            (FOLDER / each).rename(reached := FOLDER / f"{each}.reached")
            while reached.exists():
                time.sleep(0.02)


def note(log, text):
    with (FOLDER / log).open("a") as file:
        file.write(f"{text}\n")


def before(owner, name):
    def install(action):
        original = getattr(owner, name)

        def wrapper(*arguments, **options):
            action(*arguments, **options)
            return original(*arguments, **options)

        setattr(owner, name, wrapper)

    return install


def trainer(module):
    from actors.trainer.optim.optimizer import Optimizer
    from tandem.run.journal import read_batch

    @before(module.Trainer, "train")
    def _(self, shard, number, *_):
        global step
        step = number
        counts["sent"] = 0
        if any((journal := run_dir() / "rollouts").glob("step_*")):  # SFT keeps none.
            rows = {each.group: each.row for each in read_batch(journal, step)}
            note("trained.log", " ".join(map(str, [step, *map(rows.get, dict.fromkeys(shard.scores.groups))])))

    @before(sys.modules["actors.trainer.model.gpt"].PackedGPT, "forward")
    def _(self, micro_batch, *_):
        gate(f"forward-{step}")
        if (limit := FOLDER / f"memory-{step}").exists() and len(micro_batch.tokens) > int(limit.read_text()):
            module.torch.empty(2**50)

    @before(Optimizer, "step")
    def _(self, lr):
        note("lr.log", f"{step} {lr!r}")
        if (FOLDER / f"nan-{step}").exists():
            self.megatron.get_parameters()[0].main_grad.view(-1)[0] = float("nan")
        if (FOLDER / f"spike-{step}").exists():
            self.megatron.get_parameters()[0].main_grad.view(-1)[0] = 1e6
        self.megatron.step_with_ready_grads = held(self.megatron, f"optimizer-{step}")

    @before(module.checkpoint.checkpoints, "checksums")
    def _(files):
        for draft in run_dir().glob("checkpoints/.writer-*/iter_*"):  # Its tensors are written by now.
            gate(f"checkpoint-{int(draft.name[5:])}")

    from actors.weights.transfer.broadcast import BroadcastGroup

    @before(BroadcastGroup, "send")
    def _(self, tensor):
        counts["sent"] += 1
        if counts["sent"] == 2:
            gate(f"push-{step}")


def memory_checkpoint(module):
    @before(module.MemoryCheckpoint, "_write_header")
    def _(self, header):
        if header:  # The tensors are copied by now.
            gate(f"copy-{step}")


def held(optimizer, name):
    """The weights have moved when the gate is reached, and the step is not over."""

    def step_and_wait():
        result = type(optimizer).step_with_ready_grads(optimizer)
        if (FOLDER / f"flatten-{step}").exists():  # Every token becomes about as likely as any other.
            for parameter in optimizer.get_parameters():
                parameter.data.mul_(0.01)
        gate(name)
        return result

    return step_and_wait


def scheduler(module):
    @before(module.Scheduler, "_prefill")
    def _(self, entries):
        if entries[0][0].params.sampling_seed:  # Evaluations and probes have none.
            counts[self.weight_version] += 1
            if counts[self.weight_version] == 2:  # One group is finished.
                gate(f"generation-{int(self.weight_version.partition('.')[2]) + 1}")

    @before(module.Scheduler, "_decode")
    def _(self):
        time.sleep(0.03 * (FOLDER / "slow-decode").exists())

    @before(module.Generation, "finish")
    def _(self, reason):
        if self.params.sampling_seed and reason["type"] != "abort":
            note("generated.log", self.params.sampling_seed)


def updates(module):
    @before(module.Updates, "end")
    def _(self):
        counts["updates"] += self._open
        if self._open and (FOLDER / f"garble-{counts['updates']}").exists():
            self._decoder.parameters["model.norm.weight"].mul_(1.5)


def client(module):
    original = module.ServerClient.load_adapter

    async def load_adapter(self, config, tensors, version):
        """`no-adapter` leaves the server without it, and `misnamed` renames a tensor in its pickle."""
        gate(f"push-{version.partition('.')[2]}")
        if (FOLDER / "misnamed").exists():
            tensors = base64.b64encode(
                base64.b64decode(tensors).replace(b"1.mlp.down_proj", b"1.mlp.dowm_proj")
            ).decode()
        await original(self, config, tensors, version)
        if (FOLDER / "no-adapter").exists():
            await self._unload_adapter()

    module.ServerClient.load_adapter = load_adapter


PATCHES = {"actors.trainer.trainer": trainer, "actors.engine.scheduler": scheduler, "actors.engine.updates": updates}
PATCHES |= {"actors.servers.client": client, "actors.trainer.memory_checkpoint": memory_checkpoint}


class Patcher:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in PATCHES:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), PATCHES[name](module))
        return spec


if "FAULTS" in os.environ:
    sys.meta_path.insert(0, Patcher)
