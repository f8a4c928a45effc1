"""A server that a test starts, and pushes transformers' weights to."""

import asyncio
from contextlib import contextmanager, suppress

import numpy as np
import requests
import torch

from actors.doctor.pair import LocalTrainer
from actors.servers import weight_sync
from actors.servers.client import Sampling, ServerClient
from actors.servers.process import ServerProcess, ServerSpec
from actors.weights.transfer.sender import Sender
from tandem.config.sglang import DELTA_LOADER
from tandem.models.config import read_architecture
from tandem.system.environment import LOOPBACK, torch_network
from tandem.system.paths import tail
from tests import sglang, tiny
from tests.commands import ROOT, shell_env, wait_for
from tests.device import DEVICE

PROMPT = [1, 40, 41, 42, 43, 44]


class RunningServer(weight_sync.ServerGroup):
    def __init__(self, process, launch):
        super().__init__([launch.size], [[(0, device) for device in range(launch.size)]], may_be_asleep=True)
        self.process, self.url, self.key, self.size = process, process.info.url, process.info.key, launch.size

    def call(self, endpoint, method="POST", key=None, **body):
        with requests.Session() as http:
            http.trust_env = False
            headers = {"Authorization": f"Bearer {key or self.key}"}
            return http.request(method, f"{self.url}/{endpoint}", json=body, headers=headers, timeout=120)

    def generate(self, input_ids=PROMPT, rid=None, **params):
        return self.call("generate", input_ids=input_ids, sampling_params=params, return_logprob=True, rid=rid)

    def ask(self, action, *arguments):
        """Through the client that runs use."""

        async def run():
            client = ServerClient(self.process.info, 120, 120)
            try:
                await client.describe()
                return await action(client, *arguments)
            finally:
                await client.close()

        return asyncio.run(run())

    def sample(self, sampling, number=3):
        return self.ask(ServerClient.generate, [np.array(PROMPT, np.int32)] * number, range(number), sampling)

    def gap(self, folder, temperature=1.0):
        """Between the log-probs of a group from this server and those of transformers."""
        replies, model = self.sample(Sampling(8, temperature)), tiny.load(folder).requires_grad_(False)
        gaps = [abs(tiny.logprobs(model, PROMPT, r.tokens, temperature).numpy() - r.logprobs).max() for r in replies]
        return max(gaps), {reply.weight_version for reply in replies}

    def call_each(self, method, arguments):
        return [self.ask(method, *arguments[0])]

    def push(self, folder, version, mode="broadcast", send_only=None, misspell=""):
        """Plays the trainer's side, which may die after `send_only` buckets. Returns its Sender."""
        model, tensors = read_architecture(folder), tiny.stored(folder)

        def gather(bucket, out):
            return torch.cat([tensors[name].flatten().view(torch.uint8) for name in bucket], out=out)

        sender = Sender(model, gather, torch.device("cpu"), "float32", 120_000, is_source=True)
        trainer = LocalTrainer(sender, folder, self.process.info.log.with_name(version))
        trainer.buckets = [{name + "s" * (name == misspell): each[name] for name in each} for each in sender.buckets]
        if send_only:
            sender.buckets = sender.buckets[:send_only]
            sender.broadcast = lambda: (Sender.broadcast(sender), sender.leave_group())
        weight_sync.connect(trainer, self)
        weight_sync.push(trainer, self, mode, version)
        sender.trainer, sender.tensors = trainer, tensors
        return sender

    def push_changes(self, sender, version):
        """Sends what a test has changed in `sender.tensors`, after a `push` by delta."""
        self.up_to_date = [0]
        weight_sync.push(sender.trainer, self, "delta", version)
        self.up_to_date = ()


@contextmanager
def running(engine, model, folder, size=1, num_nodes=1, probe="health", imports=ROOT, dtype="float32", **options):
    options |= {"custom_weight_loader": [DELTA_LOADER]}
    theirs = {"python": sglang.python(), "options": sglang.OPTIONS | options} if engine == "sglang" else {}
    env = shell_env(
        OMP_NUM_THREADS=1,
        PYTHONPATH=imports,
        **torch_network(LOOPBACK),
        **(sglang.TWO_RANKS if size * options.get("dp_size", 1) > 1 else {}),
    )
    parts = []

    def answers():
        for part, log in zip(parts, logs, strict=True):
            assert part.exit_code() is None, tail(log, 40)
        with suppress(requests.ConnectionError):
            return server.call(probe, "GET").ok

    try:
        for node, log in enumerate(logs := [folder / f"server-{node}.log" for node in range(num_nodes)]):
            launch = ServerSpec(engine, model, DEVICE, dtype, size, num_nodes, node, **theirs)
            parts.append(ServerProcess(launch, LOOPBACK, log, env, parts[0].info if parts else None))
        server = RunningServer(parts[0], launch)
        wait_for(answers, 400)
        yield server
    finally:
        for part in parts:
            part.end()
