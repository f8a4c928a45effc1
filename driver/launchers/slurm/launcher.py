"""Submits a Slurm batch job, or starts a job step in the allocation that the user is in."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from driver.launchers.base import Launcher, LaunchRecord
from driver.launchers.control_dir import ControlDir
from driver.launchers.job_spec import NODE_ARGUMENTS, JobSpec
from driver.launchers.slurm import script
from driver.launchers.slurm.job import SlurmJob, ask_slurm
from driver.launchers.slurm.settings import SlurmSettings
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

STEP_VARIABLES = re.compile("SLURM_(STEP|CPU_BIND|MEM_BIND|NTASKS|NPROCS|DISTRIBUTION)")
"""The variables of an enclosing srun, which would restrict our srun to that step's resources."""


class SlurmLauncher(Launcher):
    site: SlurmSettings
    shares_disk = True

    def __init__(self, site: SlurmSettings, cluster: ClusterConfig) -> None:
        super().__init__(site, cluster)
        self._allocation = os.environ.get("SLURM_JOB_ID")
        if site.apt and not site.image:
            raise InputError("slurm.apt needs a container: give slurm.image.")
        if self._allocation and cluster.nodes > (have := int(os.environ.get("SLURM_JOB_NUM_NODES", 1))):
            raise InputError(
                f"cluster.nodes is {cluster.nodes}, but this is inside Slurm job {self._allocation}, which has "
                f"{have}. To submit a new job from here, unset SLURM_JOB_ID."
            )

    def node(self) -> Node:
        return Node("", self.site.cpus or max(8 * self._gpus, 64), self._gpus, self.cluster.hardware)

    def adapt(self, spec: JobSpec, config: Config | None) -> JobSpec:
        site = self.site
        keeps = config and config.run.on_failure == "keep" and not config.eval.only
        self._logs = site.log_dir or (config.run.dir / "logs" if config else paths.absolute("."))
        self._run_paths = [config.run.dir, *(path for found in paths_in(config) for path in found)] if config else []
        self._run_paths += [config.checkpoint.load] if config and config.checkpoint.load else []
        return replace(
            spec,
            env=({"HF_HOME": str(_hub_home())} if site.image else {}) | spec.env,
            idle_seconds=config.run.idle_minutes * 60 if config and keeps else 0,
            goes_on=not self._allocation and (spec.saves if site.requeue is None else site.requeue),
            seconds=self._seconds_left() if self._allocation else None,
        )

    def files(self, spec: JobSpec, snapshot: Snapshot, secrets: Mapping[str, str]) -> dict[str, str]:
        if self._allocation:
            text = script.step_script(spec, self._srun(spec))
        else:
            requeues = self.site.max_requeues * spec.goes_on
            text = script.batch_script(spec, self._options(spec), self._srun(spec), self._grace, requeues)
        return {"job.sbatch": text, "order.json": spec.text(indent=2)}

    def submit(self, spec: JobSpec, snapshot: Snapshot, secrets: Mapping[str, str]) -> LaunchRecord:
        files, control = self.files(spec, snapshot, secrets), ControlDir.of(spec.name)
        self._stage(spec, snapshot, secrets)
        self._logs.mkdir(parents=True, exist_ok=True)  # Slurm fails a job whose log has no folder.
        for name, text in files.items():
            write_file(control.path / name, text)
        # Slurm stores a job's environment, and its administrators can read that.
        env = {
            name: value
            for name, value in os.environ.items()
            if name == "SLURM_JWT" or not (name in secrets or is_secret(name, value) or STEP_VARIABLES.match(name))
        }
        path = str(control.path / "job.sbatch")
        try:
            job_id = self._allocation or ask_slurm("sbatch", "--parsable", path, env=env).split(";")[0].split()[-1]
        except TandemError:
            control.secrets.unlink()
            raise
        log = self._logs / f"{spec.name}-{job_id}.log"
        if self._allocation:
            with log.open("ab") as output:
                streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
                subprocess.Popen(["bash", path], env=env, start_new_session=True, **streams)  # type: ignore[call-overload]
        details: dict[str, object] = {"script": path, "log": str(log), "_nodes": self._fixed_settings(spec)}
        details["_held"] = bool(self._allocation)
        return LaunchRecord("slurm", job_id, spec.name, spec.id, spec.run_dir, details)

    def attach(
        self, launch: LaunchRecord, spec: JobSpec, snapshot: Snapshot, secrets: Mapping[str, str]
    ) -> LaunchRecord | None:
        control, job = ControlDir.of(launch.name), SlurmJob(launch)
        if not (control.waiting and job.status().alive):
            return None
        if changed := sorted(set(self._fixed_settings(spec)) ^ set(launch.details["_nodes"])):
            raise InputError(
                f"Slurm job {launch.id} is waiting for this run, but was started with other settings "
                f"({', '.join(changed)}). Undo those changes, or first end the job with `tandem stop`."
            )
        first = JobSpec.read(control.spec.read_text())
        spec = replace(spec, name=first.name, port=first.port, goes_on=first.goes_on)
        self._stage(spec, snapshot, secrets)
        read_from = job.log.stat().st_size
        if not control.deliver(spec):
            job.wait_for_end()
            return None
        return replace(launch, order_id=spec.id, details=launch.details | {"_read_from": read_from})

    def summary(self) -> dict[str, object]:
        site = self.site
        if self._allocation:
            return {"allocation": "the one that you hold"}
        return {"GPUs a node": self._gpus, "partition": site.partition, "account": site.account, "time": site.time}

    def _stage(self, spec: JobSpec, snapshot: Snapshot, credentials: Mapping[str, str]) -> None:
        snapshot.write(spec.staged_dir)
        if not (self.site.image or self.site.python):  # The nodes may not reach a package index.
            packages.install_pip(spec.pip)
        (control := ControlDir.of(spec.name)).create()
        secrets.store(control.secrets, credentials)

    @cached_property
    def _gpus(self) -> int:
        site, cluster = self.site, self.cluster
        named = HARDWARE[cluster.hardware].gpus_per_node if cluster.hardware else None
        if (given := next((n for n in (site.gpus, cluster.gpus_per_node, named) if n is not None), None)) is not None:
            return given
        if self._allocation and (held := os.environ.get("SLURM_GPUS_ON_NODE", "")).isdecimal():
            return int(held)
        with suppress(TandemError):  # A dry run needs no Slurm.
            wanted = os.environ.get("SLURM_JOB_PARTITION") if self._allocation else site.partition
            rows = [line.split() for line in ask_slurm("sinfo", "--noheader", "--format=%P %G").splitlines()]
            ours = [gres for name, gres in rows if (name.rstrip("*") in wanted.split(",") if wanted else "*" in name)]
            counts = [int(found[1]) for each in ours if (found := re.search(r"gpu(?::[^:(,]+)?:(\d+)\b", each))]
            return min(counts, default=0)
        return 0

    @property
    def _grace(self) -> int:
        limit = seconds_of(self.site.time) / 4 if self.site.time else 0
        return max(1, int(min(self.site.grace_minutes * 60, limit or 65535)))

    def _seconds_left(self) -> float | None:
        with suppress(TandemError, ValueError):  # It may be UNLIMITED.
            left = seconds_of(ask_slurm("squeue", "--noheader", f"--jobs={self._allocation}", "--format=%L").strip())
            return left - min(self.site.grace_minutes * 60, left / 4)
        return None

    def _fixed_settings(self, spec: JobSpec) -> list[str]:
        """Returns the settings that can't change once the job has started."""
        keys = ("gpus", "cpus", "memory", "image", "mounts", "python", "apt", "env")
        return [f"cluster.nodes {spec.nodes}", *(f"slurm.{key} {getattr(self.site, key)}" for key in keys)]

    def _options(self, spec: JobSpec) -> list[str]:
        site = self.site
        values = {
            "job-name": spec.name,
            "nodes": spec.nodes,
            "ntasks-per-node": 1,
            "partition": site.partition,
            "account": site.account,
            "qos": site.qos,
            "time": site.time,
            "gres": f"gpu:{self._gpus}" if self._gpus else None,
            "cpus-per-task": self._cpus,
            "mem": site.memory or ("0" if site.exclusive else None),
            "exclude": site.exclude,
            "output": script.log_pattern(self._logs),
            "open-mode": "append",
            "signal": f"B:USR1@{self._grace}",
        }
        switches = ["--exclusive"] * site.exclusive + ["--requeue" if spec.goes_on else "--no-requeue"]
        return [*(f"--{name}={value}" for name, value in values.items() if value is not None), *switches, *site.options]

    @property
    def _cpus(self) -> int | None:
        return self.site.cpus or (None if self.site.exclusive else max(2, 8 * self._gpus))

    def _srun(self, spec: JobSpec) -> list[str]:
        site = self.site
        # A node that never starts would hang the step, so srun ends five minutes after the first node has.
        command = ["srun", f"--nodes={spec.nodes}", f"--ntasks={spec.nodes}", "--ntasks-per-node=1", "--wait=300"]
        command += ["--kill-on-bad-exit=0", "--cpu-bind=none", "--export=ALL"]
        if self._allocation:
            command += ["--overlap", "--whole", "--relative=0"]
        elif self._cpus:  # Since Slurm 22.05, srun doesn't inherit it.
            command += [f"--cpus-per-task={self._cpus}"]
        if site.image:
            image = paths.absolute(site.image) if Path(site.image).is_file() else site.image
            command += [f"--container-image={image}", f"--container-mounts={','.join(self._mounts(spec))}"]
            command += ["--container-env=PYTHONPATH"]
            command += ["--container-remap-root", "--container-writable"] if site.apt else []
        python = site.python or ("python" if site.image else sys.executable)
        return [*command, python, *NODE_ARGUMENTS, str(ControlDir.of(spec.name).spec)]

    def _mounts(self, spec: JobSpec) -> list[str]:
        named = {self.home, _hub_home(), paths.absolute("."), *self._run_paths}
        folders = {next(each for each in (path, *path.parents) if each.is_dir()) for path in named} - {Path("/")}
        outermost = sorted(each for each in folders if not folders.intersection(each.parents))
        if bad := next((each for each in outermost if re.search("[,:]", str(each))), None):
            raise InputError(f"{bad} can't be mounted into a container: it has a comma or a colon.")
        return [*(f"{each}:{each}" for each in outermost), *self.site.mounts]


def seconds_of(time: str) -> int:
    """Parses Slurm's time formats: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    days, dash, clock = time.rpartition("-")
    parts = list(map(int, clock.split(":")))
    units = (3600, 60, 1) if dash or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _hub_home() -> Path:
    return paths.absolute(os.environ.get("HF_HOME") or "~/.cache/huggingface")


LAUNCHER, JOB = SlurmLauncher, SlurmJob
