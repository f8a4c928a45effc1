"""Submits a Modal job: one detached call of one function, on one container or a cluster of them."""

import json
import re
import secrets as randomness
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import modal

from driver.launchers.base import JobHandle, JobStatus, Launcher, LaunchRecord, Show, polling, state_after
from driver.launchers.job_spec import KEY_VARIABLE, JobSpec
from driver.launchers.modal.function import STATUS_DICT, VOLUMES
from driver.launchers.modal.settings import ModalSettings
from driver.staging.snapshot import Snapshot
from tandem.config.schema import ClusterConfig, Config
from tandem.system import paths
from tandem.system.errors import InputError, RunError, did_you_mean, reason_of
from tandem.system.hardware import Node

GPU_GIB = {"T4": 15, "L4": 22, "A10": 22, "A10G": 22, "L40S": 44, "A100": 39, "A100-40GB": 39, "A100-80GB": 79}
GPU_GIB |= {"RTX-PRO-6000": 95, "H100": 79, "H100!": 79, "H200": 140, "B200": 179, "B200+": 179, "B300": 268}
MAX_NODES = 32
SYSTEM_PACKAGES = ["bubblewrap", "git", "libibverbs-dev", "libibverbs1", "libnuma1"]
LOG_ENTRIES, POLL_SECONDS = 5000, 5
CALL_FAILURES = tuple(
    getattr(modal.exception, name)
    for name in ("FunctionTimeoutError", "RemoteError", "InternalFailure", "ExecutionError", "NotFoundError")
)


class ModalLauncher(Launcher):
    site: ModalSettings

    def __init__(self, site: ModalSettings, cluster: ClusterConfig) -> None:
        super().__init__(site, cluster)
        root = Path(site.root)
        self.home, self.runs = root / "models/tandem", root / "runs"
        self.persistent_dirs = tuple(root / name for name in VOLUMES)
        self._gpu_kind, self._num_gpus = _gpu(site, cluster)
        if site.root in ("/root", "/tmp"):
            raise InputError(f"modal.root can't be {site.root}, where Modal keeps files of its own.")

    def node(self) -> Node:
        kind, gpus = self._gpu_kind, self._num_gpus
        return Node("", max(self._cpus, gpus), gpus, kind, gpu_bytes=GPU_GIB[kind] << 30)

    def staged_at(self, snapshot: Snapshot) -> Path:
        return Path(self.site.root, "staged", snapshot.key())

    def adapt(self, spec: JobSpec, config: Config | None) -> JobSpec:
        if config and spec.nodes > 1 and config.rollout.sync == "disk":
            raise InputError("rollout.sync can't be disk on several Modal nodes: they don't see each other's writes.")
        if spec.run_dir and not Path(spec.run_dir).is_relative_to(self.runs):
            raise InputError(f"On Modal, run.dir has to be in {self.runs}, or any folder of your own machine.")
        limit = self.site.hours * 3600
        return replace(
            spec,
            env=spec.env | {"HF_HOME": f"{self.site.root}/models/huggingface"},
            pip=[],  # Both kinds of package are built into the image.
            apt=[],
            seconds=limit - min(self.site.grace_minutes * 60, limit / 4),
            goes_on=spec.saves,
        )

    def files(self, spec: JobSpec, snapshot: Snapshot, secrets: Mapping[str, str]) -> dict[str, str]:
        return {"app.json": json.dumps(self.describe(spec, secrets), indent=2), "order.json": spec.text(indent=2)}

    def describe(self, spec: JobSpec, secrets: Mapping[str, str]) -> dict[str, Any]:
        """Returns the app as plain data, which `build` uses and a dry run prints."""
        site = self.site
        pins = re.findall(r"(?m)^[^#\s]+", paths.shipped("image/requirements.txt").read_text())
        return {
            "name": spec.name,
            "image": {
                "from": site.image,
                "python": f"{sys.version_info.major}.{sys.version_info.minor}",  # The function travels as a pickle.
                "apt": [*SYSTEM_PACKAGES, *site.apt],
                "pip": [pins, list(site.pip)],
                "staged": str(spec.staged_dir),
            },
            "function": {
                "gpu": f"{self._gpu_kind}:{self._num_gpus}" if self._num_gpus else None,
                "cpu": self._cpus,
                "memory": int((site.memory_gib or max(16, 32 * self._num_gpus)) * 1024),
                "timeout": round(site.hours * 3600),
            },
            "cluster": {"size": spec.nodes, "rdma": site.rdma} if spec.nodes > 1 else None,
            "retries": site.retries * spec.goes_on,
            "volumes": {f"{site.root}/{name}": f"{site.volumes}-{name}" for name in VOLUMES},
            "named_secrets": list(site.secrets),
            "secret_variables": sorted(secrets),
        }

    def build(self, spec: JobSpec, snapshot: Snapshot, secrets: Mapping[str, str]) -> tuple[modal.App, modal.Function]:
        """Builds the app and its function, which needs no account."""
        app = self.describe(spec, secrets)
        staged, code, names = paths.home() / "staged" / f"{snapshot.key()}-upload", spec.code, app["volumes"]
        snapshot.write(staged, link_large=True)
        image = modal.Image.from_registry(app["image"]["from"], add_python=app["image"]["python"]).entrypoint([])
        image = image.apt_install(app["image"]["apt"])
        for packages in filter(None, app["image"]["pip"]):  # Two layers, so that the large one is built once.
            image = image.pip_install(packages)

        def node(spec_text: str) -> int:
            import sys

            sys.path.insert(0, code)
            from driver.launchers.modal.function import run_node

            return run_node(spec_text, names)

        built = modal.App(app["name"], include_source=False)
        stored = [*map(modal.Secret.from_name, app["named_secrets"])]
        function = built.function(
            name="node",
            serialized=True,
            image=image.add_local_dir(staged, app["image"]["staged"]),
            volumes={path: modal.Volume.from_name(name, create_if_missing=True) for path, name in names.items()},
            secrets=[*stored, modal.Secret.from_dict({**secrets, KEY_VARIABLE: randomness.token_hex(32)})],
            retries=modal.Retries(max_retries=app["retries"], initial_delay=1, backoff_coefficient=1),
            single_use_containers=True,  # A retry needs the volumes as they are now.
            **app["function"],
        )(modal.clustered(**app["cluster"])(node) if app["cluster"] else node)
        return built, function

    def submit(self, spec: JobSpec, snapshot: Snapshot, secrets: Mapping[str, str]) -> LaunchRecord:
        with _api_errors("take the job"):
            app, function = self.build(spec, snapshot, secrets)
            with modal.enable_output(), app.run(detach=True):
                call, page = function.spawn(spec.text()), app.get_dashboard_url()
        details = {"page": page}
        if spec.run_dir:
            model = Path(spec.run_dir).relative_to(self.runs) / "hf"
            details["model"] = shlex.join(["modal", "volume", "get", f"{self.site.volumes}-runs", str(model)])
        return LaunchRecord("modal", call.object_id, spec.name, spec.id, spec.run_dir, details)

    def summary(self) -> dict[str, object]:
        gpus = self._num_gpus and f"{self._num_gpus} x {self._gpu_kind}"
        return {"GPUs a node": gpus, "time": f"{self.site.hours:g} h an attempt"}

    @property
    def _cpus(self) -> float:
        return self.site.cpus or max(4, 4 * self._num_gpus)


def _gpu(site: ModalSettings, cluster: ClusterConfig) -> tuple[str, int]:
    """Returns a node's kind and number of GPUs. Modal itself refuses bad ones only after it has built the image."""
    kind, colon, number = (site.gpu or cluster.hardware or "H100").upper().partition(":")
    if kind not in GPU_GIB:
        raise InputError(f"Modal has no GPU {kind}.{did_you_mean(kind, GPU_GIB)} It has {', '.join(GPU_GIB)}.")
    whole = 4 if kind.startswith("A10") and not kind.startswith("A100") else 8
    if colon and not (number.isdecimal() and int(number)):
        raise InputError(f"modal.gpu is {site.gpu!r}, but it should look like L4 or H100:8.")
    usual = whole if cluster.nodes > 1 or (cluster.hardware and not site.gpu) else 1
    on_cpu = cluster.gpus_per_node == 0 and not site.gpu
    count = int(number) if colon else 0 if on_cpu else cluster.gpus_per_node or usual
    if count > whole:
        raise InputError(f"A Modal node has at most {whole} {kind} GPUs, not {count}. Raise cluster.nodes.")
    if cluster.nodes > MAX_NODES:
        raise InputError(f"cluster.nodes is {cluster.nodes}, and a Modal cluster has at most {MAX_NODES}.")
    if cluster.nodes > 1 and count != whole:
        raise InputError(f"Each node of a Modal cluster has all of its GPUs: give --modal.gpu {kind}:{whole}.")
    return kind, count


class ModalJob(JobHandle):
    def status(self) -> JobStatus:
        with _api_errors("report the job's status"):
            statuses = modal.Dict.from_name(STATUS_DICT, create_if_missing=True)
            run = statuses.get(self.launch.name) or {}
            try:
                exit_code = self._call().get(timeout=0)
            except modal.exception.OutputExpiredError:
                return JobStatus(run.get("state", "failed"), "expired", alive=False, run=run)
            except TimeoutError:
                return JobStatus("running" if run.get("state") == "running" else "starting", "running", True, run)
            except Exception as error:  # Modal re-raises the function's own exception.
                if isinstance(error, modal.exception.Error) and not isinstance(error, CALL_FAILURES):
                    raise
                state = "stopped" if statuses.get(f"{self.launch.name}/stop") else "failed"
                return JobStatus(state, reason_of(error), alive=False, run=run)
        run = run | {"exit_code": exit_code}
        return JobStatus(state_after(exit_code), f"ended with status {exit_code}", alive=False, run=run)

    def show_log(self, show: Show, *, follow: bool) -> None:
        with _api_errors("show the log"):
            logs = self._call().logs
            for entry in logs.stream() if follow and self.status().alive else logs.tail(entries=LOG_ENTRIES):
                show(entry.message.removesuffix("\n"))

    def follow(self, show: Show) -> int:
        while True:
            with polling(show, POLL_SECONDS), _api_errors("show the log"):
                if not (status := self.status()).alive:
                    break
                for entry in self._call().logs.stream():  # The stream ends when the call does.
                    show(entry.message.removesuffix("\n"))
        if (exit_code := status.run.get("exit_code")) is None:
            show(f"error: Modal job {self.launch.id} has failed: {status.detail}")
        return 1 if exit_code is None else exit_code

    def stop(self) -> None:
        with _api_errors("stop the job"):
            statuses = modal.Dict.from_name(STATUS_DICT, create_if_missing=True)
            statuses.put(f"{self.launch.name}/stop", True)
            if statuses.get(self.launch.name) is None:  # The job has no nodes yet.
                self._call().cancel()

    def _call(self) -> modal.FunctionCall:
        return modal.FunctionCall.from_id(self.launch.id)


@contextmanager
def _api_errors(what: str) -> Iterator[None]:
    try:
        yield
    except (modal.exception.AuthError, modal.exception.InvalidError, modal.exception.NotFoundError) as error:
        raise InputError(f"Modal did not {what}: {error}") from None
    except modal.exception.Error as error:
        raise RunError(f"Modal did not {what}: {error}") from None


LAUNCHER, JOB = ModalLauncher, ModalJob
