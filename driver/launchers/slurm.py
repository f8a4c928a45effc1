"""Slurm: a batch job, or a step of the allocation that the user is in."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from driver.launchers import slurm_script
from driver.launchers.mailbox import ControlDir
from driver.launchers.order import JobSpec
from driver.launchers.service import Launch, Launcher
from driver.launchers.site import SlurmSite
from driver.launchers.slurm_job import SlurmJob, ask_slurm
from driver.staging import packages
from driver.staging.relocation import paths_in
from driver.staging.snapshot import Snapshot
from tandem.config.schema import ClusterConfig, Config
from tandem.run import secrets
from tandem.system import paths
from tandem.system.environment import is_secret
from tandem.system.errors import InputError, TandemError
from tandem.system.hardware import HARDWARE, Node
from tandem.system.publish import write_file

OF_ONE_STEP = ("SLURM_STEP", "SLURM_CPU_BIND", "SLURM_MEM_BIND", "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_DISTRIBUTION")
"""An enclosing srun's variables, which would narrow ours."""


class SlurmLauncher(Launcher):
    shares_disk = True

    def __init__(self, site: SlurmSite, cluster: ClusterConfig) -> None:
        self._site, self._cluster, self.home = site, cluster, paths.home()
        self._held = os.environ.get("SLURM_JOB_ID")
        if site.apt and not site.image:
            raise InputError("slurm.apt needs a container: give slurm.image.")
        if self._held and cluster.nodes > (have := int(os.environ.get("SLURM_JOB_NUM_NODES", 1))):
            raise InputError(
                f"cluster.nodes is {cluster.nodes}, but this is inside Slurm job {self._held}, which has {have}. To "
                "submit a new job from here, unset SLURM_JOB_ID."
            )

    def node(self) -> Node:
        return Node("", self._site.cpus or max(8 * self._gpus, 64), self._gpus, self._cluster.hardware)

    def adapt(self, order: JobSpec, config: Config | None) -> JobSpec:
        site = self._site
        is_brief = not order.saves or re.search(
            r"(?i)(?<![a-z])debug(?![a-z])", f"{site.partition} {site.qos} {order.name}"
        )
        keeps = config and config.run.on_failure == "keep" and not config.eval.only
        self._logs = site.log_dir or (config.run.dir / "logs" if config else paths.absolute("."))
        self._named = [config.run.dir, *(path for found in paths_in(config) for path in found)] if config else []
        self._named += [config.checkpoint.load] if config and config.checkpoint.load else []
        return replace(
            order,
            env=({"HF_HOME": str(_hub_home())} if site.image else {}) | order.env,
            idle_seconds=config.run.idle_minutes * 60 if config and keeps else 0,
            goes_on=not self._held and (not is_brief if site.requeue is None else site.requeue),
            seconds=self._seconds_left() if self._held else None,
        )

    def files(self, order: JobSpec, snapshot: Snapshot, secrets: Mapping[str, str]) -> dict[str, str]:
        if self._held:
            script = slurm_script.step_script(order, self._srun(order))
        else:
            requeues = self._site.max_requeues * order.goes_on
            script = slurm_script.batch_script(order, self._options(order), self._srun(order), self._grace, requeues)
        return {"job.sbatch": script, "order.json": order.text(indent=2)}

    def submit(self, order: JobSpec, snapshot: Snapshot, secrets: Mapping[str, str]) -> Launch:
        files, mailbox = self.files(order, snapshot, secrets), ControlDir.of(order.name)
        self._prepare(order, snapshot, secrets)
        self._logs.mkdir(parents=True, exist_ok=True)  # Slurm fails a job whose log has no folder.
        for name, text in files.items():
            write_file(mailbox.path / name, text)
        # Slurm stores a job's environment, and its administrators can read that.
        env = {
            name: value
            for name, value in os.environ.items()
            if name == "SLURM_JWT" or not (name in secrets or is_secret(name, value) or name.startswith(OF_ONE_STEP))
        }
        script = str(mailbox.path / "job.sbatch")
        try:
            job_id = self._held or ask_slurm("sbatch", "--parsable", script, env=env).split(";")[0].split()[-1]
        except TandemError:
            mailbox.secrets.unlink()
            raise
        log, details = self._logs / f"{order.name}-{job_id}.log", {"script": script, "_nodes": self._nodes(order)}
        if self._held:
            with log.open("ab") as output:
                streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
                subprocess.Popen(["bash", script], env=env, start_new_session=True, **streams)  # type: ignore[call-overload]
        return Launch(
            "slurm", job_id, order.name, order.id, order.run_dir, details | {"log": str(log), "_held": bool(self._held)}
        )

    def attach(self, launch: Launch, order: JobSpec, snapshot: Snapshot, secrets: Mapping[str, str]) -> Launch | None:
        mailbox, job = ControlDir.of(launch.name), SlurmJob(launch)
        if not (mailbox.waiting and job.standing().alive):
            return None
        if changed := sorted(set(self._nodes(order)) ^ set(launch.details["_nodes"])):
            raise InputError(
                f"Slurm job {launch.id} is waiting for this run, but was started with other settings "
                f"({', '.join(changed)}). Take those back, or first end it with `tandem stop`."
            )
        first = JobSpec.read(mailbox.order.read_text())
        order = replace(order, name=first.name, port=first.port, goes_on=first.goes_on)
        self._prepare(order, snapshot, secrets)
        read_from = job.log.stat().st_size
        if not mailbox.deliver(order):
            job.wait_for_end()
            return None
        return replace(launch, order_id=order.id, details=launch.details | {"_read_from": read_from})

    def summary(self) -> dict[str, object]:
        site = self._site
        if self._held:
            return {"allocation": "the one that you hold"}
        return {"GPUs a node": self._gpus, "partition": site.partition, "account": site.account, "time": site.time}

    def _prepare(self, order: JobSpec, snapshot: Snapshot, credentials: Mapping[str, str]) -> None:
        snapshot.write(Path(order.code).parent)
        if not (self._site.image or self._site.python):  # The nodes may not reach an index.
            packages.install_pip(order.pip)
        (mailbox := ControlDir.of(order.name)).create()
        secrets.store(mailbox.secrets, credentials)

    @cached_property
    def _gpus(self) -> int:
        site, cluster = self._site, self._cluster
        named = HARDWARE[cluster.hardware].gpus_per_node if cluster.hardware else None
        if (given := next((n for n in (site.gpus, cluster.gpus_per_node, named) if n is not None), None)) is not None:
            return given
        if self._held and (held := os.environ.get("SLURM_GPUS_ON_NODE", "")).isdecimal():
            return int(held)
        with suppress(TandemError):  # A dry run needs no Slurm.
            wanted = os.environ.get("SLURM_JOB_PARTITION") if self._held else site.partition
            rows = [line.split() for line in ask_slurm("sinfo", "--noheader", "--format=%P %G").splitlines()]
            ours = [gres for name, gres in rows if (name.rstrip("*") in wanted.split(",") if wanted else "*" in name)]
            return min(
                (int(found[1]) for each in ours if (found := re.search(r"gpu(?::[^:(,]+)?:(\d+)\b", each))), default=0
            )
        return 0

    @property
    def _grace(self) -> int:
        limit = seconds_of(self._site.time) / 4 if self._site.time else 0
        return max(1, int(min(self._site.grace_minutes * 60, limit or 65535)))

    def _seconds_left(self) -> float | None:
        with suppress(TandemError, ValueError):  # It may be UNLIMITED.
            left = seconds_of(ask_slurm("squeue", "--noheader", f"--jobs={self._held}", "--format=%L").strip())
            return left - min(self._site.grace_minutes * 60, left / 4)
        return None

    def _nodes(self, order: JobSpec) -> list[str]:
        """What a job that has started can't change."""
        keys = ("gpus", "cpus", "memory", "image", "mounts", "python", "apt", "env")
        return [f"cluster.nodes {order.nodes}", *(f"slurm.{key} {getattr(self._site, key)}" for key in keys)]

    def _options(self, order: JobSpec) -> list[str]:
        site = self._site
        values = {
            "job-name": order.name,
            "nodes": order.nodes,
            "ntasks-per-node": 1,
            "partition": site.partition,
            "account": site.account,
            "qos": site.qos,
            "time": site.time,
            "gres": f"gpu:{self._gpus}" if self._gpus else None,
            "cpus-per-task": self._cpus,
            "mem": site.memory or ("0" if site.exclusive else None),
            "exclude": site.exclude,
            "output": slurm_script.log_pattern(self._logs),
            "open-mode": "append",
            "signal": f"B:USR1@{self._grace}",
        }
        switches = ["--exclusive"] * site.exclusive + ["--requeue" if order.goes_on else "--no-requeue"]
        return [*(f"--{name}={value}" for name, value in values.items() if value is not None), *switches, *site.options]

    @property
    def _cpus(self) -> int | None:
        return self._site.cpus or (None if self._site.exclusive else max(2, 8 * self._gpus))

    def _srun(self, order: JobSpec) -> list[str]:
        site = self._site
        # A node that never starts would hold the step for ever, so it has five minutes more than the others.
        words = ["srun", f"--nodes={order.nodes}", f"--ntasks={order.nodes}", "--ntasks-per-node=1", "--wait=300"]
        words += ["--kill-on-bad-exit=0", "--cpu-bind=none", "--export=ALL"]
        if self._held:
            words += ["--overlap", "--whole", "--relative=0"]
        elif self._cpus:  # Since Slurm 22.05, srun doesn't inherit it.
            words += [f"--cpus-per-task={self._cpus}"]
        if site.image:
            image = paths.absolute(site.image) if Path(site.image).is_file() else site.image
            words += [f"--container-image={image}", f"--container-mounts={','.join(self._mounts(order))}"]
            words += [
                "--container-env=PYTHONPATH",
                *["--container-remap-root", "--container-writable"] * bool(site.apt),
            ]
        python = site.python or ("python" if site.image else sys.executable)
        return [*words, python, *slurm_script.NODE, str(ControlDir.of(order.name).order)]

    def _mounts(self, order: JobSpec) -> list[str]:
        named = {self.home, _hub_home(), paths.absolute("."), *self._named}
        folders = {next(each for each in (path, *path.parents) if each.is_dir()) for path in named} - {Path("/")}
        outermost = sorted(each for each in folders if not folders.intersection(each.parents))
        if bad := next((each for each in outermost if re.search("[,:]", str(each))), None):
            raise InputError(f"{bad} can't be mounted into a container: it has a comma or a colon.")
        return [*(f"{each}:{each}" for each in outermost), *self._site.mounts]


def seconds_of(time: str) -> int:
    """Slurm reads M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    days, dash, clock = time.rpartition("-")
    parts = list(map(int, clock.split(":")))
    units = (3600, 60, 1) if dash or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _hub_home() -> Path:
    return paths.absolute(os.environ.get("HF_HOME") or "~/.cache/huggingface")


LAUNCHER, JOB = SlurmLauncher, SlurmJob
