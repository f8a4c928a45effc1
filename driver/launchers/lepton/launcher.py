"""Submits a Lepton batch job. Its command carries the code, since the service has no way to upload files."""

import base64
import json
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from leptonai.api.v2.client import APIClient
from leptonai.api.v2.job_validation import MAX_JOB_NAME_LENGTH, validate_job_create
from leptonai.api.v2.spec_utils import make_env_vars_from_strings, make_mounts_from_strings
from leptonai.api.v2.types.affinity import LeptonResourceAffinity
from leptonai.api.v2.types.common import Metadata
from leptonai.api.v2.types.deployment import LeptonContainer, LeptonLog, QueueConfig
from leptonai.api.v2.types.job import LeptonJob, LeptonJobUserSpec
from leptonai.api.v2.types.secret import SecretItem
from leptonai.api.v2.utils import WorkspaceError
from requests import RequestException

from driver.display import terminal
from driver.launchers.base import JobHandle, JobStatus, Launcher, LaunchRecord, Show, polling
from driver.launchers.job_spec import JobSpec
from driver.launchers.lepton.settings import LeptonSettings
from driver.staging.snapshot import Snapshot
from tandem.config.hidden import required_secrets
from tandem.config.schema import ClusterConfig, Config
from tandem.system.errors import STOPPED, InputError, RunError, TandemError, did_you_mean, reason_of
from tandem.system.hardware import HARDWARE, Node
from tandem.system.messages import STEP

MAX_ARCHIVE_BYTES, MAX_STAGED_BYTES = 600_000, 32 << 20
"""Kubernetes stores a job in at most 1.5 MB. Files over MAX_STAGED_BYTES would never compress to fit."""
CHUNK_BYTES = 100_000
"""The archive is split over several arguments, since Linux takes none over 128 KiB."""
POLL_SECONDS = 5
STATES = {"Running": "running", "Completed": "finished", "Failed": "failed"}
STATES |= dict.fromkeys(("Stopped", "Deleted"), "stopped")

UNPACK = """\
import base64, io, json, os, sys, tarfile, tempfile
spec, *chunks = sys.argv[1:]
code = json.loads(spec)["code"]
staged = os.path.dirname(code)
if not os.path.isdir(staged):
    os.makedirs(os.path.dirname(staged), exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=os.path.dirname(staged)) as scratch:
        with tarfile.open(fileobj=io.BytesIO(base64.b64decode("".join(chunks)))) as archive:
            archive.extractall(scratch + "/draft", **({"filter": "data"} if hasattr(tarfile, "data_filter") else {}))
        try:
            os.rename(scratch + "/draft", staged)
        except OSError:
            if not os.path.isdir(staged):
                raise
command = [sys.executable, "-P", "-m", "driver.launchers.node", spec]
os.execve(sys.executable, command, dict(os.environ, PYTHONPATH=code))
"""


class LeptonLauncher(Launcher):
    site: LeptonSettings
    max_name_length = MAX_JOB_NAME_LENGTH

    def __init__(self, site: LeptonSettings, cluster: ClusterConfig) -> None:
        super().__init__(site, cluster)
        if missing := [f"lepton.{key}" for key in ("image", "shape", "mounts") if not getattr(site, key)]:
            raise InputError(f"Lepton needs {', '.join(missing)}, in site.yaml or as flags. See docs/launchers.md.")
        with _api_errors("take lepton.mounts"):
            self._mounts = make_mounts_from_strings(list(site.mounts))
        self.persistent_dirs = tuple(Path(mount.mount_path) for mount in self._mounts)
        self._storage = Path(site.storage or self.persistent_dirs[0] / "tandem")
        if not (self._storage.is_absolute() and any(map(self._storage.is_relative_to, self.persistent_dirs))):
            raise InputError(f"lepton.storage is {self._storage}, which is in no mount, so the run would be lost.")
        self.home, self.runs = self._storage / "home", self._storage / "runs"

    def node(self) -> Node:
        shape, cluster = self.site.shape or "", self.cluster
        found = re.match(r"gpu\.(?:(\d+)x)?([a-z0-9]+)", shape)
        kind = cluster.hardware or (found[2].upper() if found else None)
        usual = HARDWARE[kind].gpus_per_node if kind in HARDWARE else 8
        gpus = int(found[1] or 1) if found else 0 if shape.startswith("cpu.") else cluster.gpus_per_node or usual
        return Node("", 64, gpus, kind)

    def adapt(self, spec: JobSpec, config: Config | None) -> JobSpec:
        return replace(spec, env={"HF_HOME": str(self._storage / "huggingface")} | spec.env)

    def files(self, spec: JobSpec, snapshot: Snapshot, secrets: Mapping[str, str]) -> dict[str, str]:
        """Leaves out what only the service knows: the node group's id, and which secrets its store has."""
        group = self.site.node_group and f"<the id of {self.site.node_group}>"
        job = self._job(spec, snapshot, group, list(secrets))
        return {"job.json": json.dumps(job.model_dump(mode="json", by_alias=True, exclude_none=True), indent=2)}

    def submit(self, spec: JobSpec, snapshot: Snapshot, secrets: Mapping[str, str]) -> LaunchRecord:
        with _api_errors("take the job"):
            client = APIClient()
            job = self._job(spec, snapshot, self._group_id(client), self._secrets_in_store(client, spec, secrets))
            if self._is_mounted_here:
                snapshot.write(spec.staged_dir)
            job_id = client.job.create(job).metadata.id_
        return LaunchRecord("lepton", job_id, spec.name, spec.id, spec.run_dir)

    def summary(self) -> dict[str, object]:
        site = self.site
        return {"shape": site.shape, "node group": site.node_group, "image": site.image, "priority": site.priority}

    @property
    def _is_mounted_here(self) -> bool:
        """Whether this machine mounts the storage, as a dev pod does. An earlier job's files are the proof."""
        return (self.home / "launches").is_dir()

    def _job(self, spec: JobSpec, snapshot: Snapshot, group_id: str | None, secrets: list[str]) -> LeptonJob:
        site = self.site
        queue = QueueConfig(can_preempt=site.can_preempt, can_be_preempted=site.can_be_preempted)
        if site.priority or site.can_preempt or site.can_be_preempted:
            priority = site.priority or 4
            queue.priority_class = f"{('low', 'mid', 'high')[(priority - 1) // 3]}-{priority}000"
        named = {entry.partition("=")[0] for entry in site.secrets}
        variables = [*site.secrets, *(name for name in secrets if name not in named)]
        with _api_errors("take the job"):
            user_spec = LeptonJobUserSpec(
                resource_shape=site.shape,
                affinity=LeptonResourceAffinity(allowed_dedicated_node_groups=[group_id]) if group_id else None,
                container=LeptonContainer(
                    image=site.image, command=[site.python, "-c", UNPACK, spec.text(), *self._archive_chunks(snapshot)]
                ),
                completions=spec.nodes,
                parallelism=spec.nodes,
                intra_job_communication=spec.nodes > 1,
                max_failure_retry=0,  # A single worker can't rejoin, so only the whole job is retried.
                max_job_failure_retry=site.retries if spec.run_dir else 0,
                envs=make_env_vars_from_strings(None, variables),
                mounts=self._mounts,
                image_pull_secrets=list(site.pull_secrets),
                shared_memory_size=site.shared_memory_mib,
                queue_config=queue if queue.priority_class else None,
                log=LeptonLog(enable_collection=True),
                ttl_seconds_after_finished=7 * 86400,
            )
            metadata = Metadata(id=spec.name, name=spec.name, visibility=site.visibility)
            job = LeptonJob(metadata=metadata, spec=user_spec)
            validate_job_create(job)
        return job

    def _archive_chunks(self, snapshot: Snapshot) -> list[str]:
        if self._is_mounted_here:
            return []
        if snapshot.num_bytes > MAX_STAGED_BYTES or len(archive := snapshot.archive()) > MAX_ARCHIVE_BYTES:
            raise InputError(
                f"The code and the local files come to {snapshot.num_bytes / 1e6:.1f} MB, and a Lepton job carries "
                f"{MAX_ARCHIVE_BYTES / 1e6} MB of them, compressed. Put the model and the data on the Hub or in "
                f"{self.persistent_dirs[0]}, and name them there."
            )
        text = base64.b64encode(archive).decode()
        return [text[at : at + CHUNK_BYTES] for at in range(0, len(text), CHUNK_BYTES)]

    def _group_id(self, client: APIClient) -> str | None:
        if not (name := self.site.node_group):
            return None
        groups = {group.metadata.name: group.metadata.id_ for group in client.nodegroup.list_all()}
        if name not in groups:
            hint = did_you_mean(name, groups)
            raise InputError(f"Lepton has no node group {name!r}.{hint} It has {', '.join(groups)}.")
        return groups[name]

    def _secrets_in_store(self, client: APIClient, spec: JobSpec, secrets: Mapping[str, str]) -> list[str]:
        """Returns the names of the secrets that the job can get from Lepton's store. It uploads some if asked to."""
        site = self.site
        there = {each.name for each in client.secret.list_all()} if secrets or site.secrets else set()
        if unknown := [entry for entry in site.secrets if entry.rpartition("=")[2] not in there]:
            raise InputError(f"lepton.secrets: the store has no {', '.join(unknown)}.")
        missing = sorted(secrets.keys() - there - {entry.partition("=")[0] for entry in site.secrets})
        if missing and site.upload_secrets:
            client.secret.create([SecretItem(name=name, value=secrets[name], visibility="private") for name in missing])
            return list(secrets)
        if hidden := [key for name, key in _hidden_in(spec).items() if name in missing]:
            raise InputError(
                f"The value of {hidden[0]} can only go through Lepton's store. Add --lepton.upload_secrets, or if it "
                "is no secret, name it in the setting `public`."
            )
        if missing:
            terminal.show(
                f"WARNING: The job won't have {', '.join(missing)}. Lepton's store has no secret of that name, and "
                "--lepton.upload_secrets would put it there."
            )
        return [name for name in secrets if name in there]


def _hidden_in(spec: JobSpec) -> dict[str, str]:
    """Returns the variables that hold the run's hidden settings, each with its setting's key."""
    flags = dict(word.removeprefix("--").partition("=")[::2] for word in spec.arguments if word.startswith("--"))
    return required_secrets(json.loads(flags.pop("env", "{}")), flags) if spec.run_dir else {}


class LeptonJobHandle(JobHandle):
    def status(self) -> JobStatus:
        detail = self._state()
        state, steps = STATES.get(detail, "starting"), list[re.Match[str]]()
        if state != "starting":
            self._read_log(lambda line: steps.extend(filter(None, [STEP.match(line)])), seconds=2)
        run = {"step": int(steps[-1][1]), "steps": int(steps[-1][2])} if steps else {}
        if state == "finished" and run and run["step"] < run["steps"]:  # run.hours ended it early.
            state = "stopped"
        return JobStatus(state, detail.lower(), state in ("starting", "running"), run)

    def show_log(self, show: Show, *, follow: bool) -> None:
        if follow:
            self.follow(show)
        elif not self._read_log(show, seconds=2):
            show(f"Lepton has no log of job {self.launch.id} ({self._state().lower()}).")

    def follow(self, show: Show) -> int:
        seen: dict[str, int] = {}
        while True:
            with polling(show, POLL_SECONDS):
                state = STATES.get(self._state(), "starting")
                if state != "starting":
                    self._read_log(show, seconds=60 if state == "running" else 2, seen=seen)
                if state not in ("starting", "running"):
                    return {"finished": 0, "stopped": STOPPED}.get(state, 1)

    def stop(self) -> None:
        with _api_errors("stop the job"):
            APIClient().job.update(self.launch.id, spec={"spec": {"stopped": True}})

    def _state(self) -> str:
        with _api_errors("report the job's status"):
            try:
                status = APIClient().job.get(self.launch.id).status
            except Exception as error:
                if getattr(getattr(error, "response", None), "status_code", None) == 404:
                    return "Deleted"
                raise
        if status and status.state == "Archived":
            return "Completed" if status.succeeded else "Failed" if status.failed else "Stopped"
        return status.state.value if status and status.state else "Queueing"

    def _read_log(self, show: Show, seconds: float, seen: dict[str, int] | None = None) -> bool:
        """Shows the first node's log until it is silent for `seconds`. Lines that `seen` counts are skipped."""
        seen, jobs = {} if seen is None else seen, APIClient().job
        with _api_errors("show the log"):
            replicas = sorted((each.metadata.id_ for each in jobs.get_replicas(self.launch.id)), key=_worker_number)
        deadline, number, partial = time.monotonic() + 5 * seconds, 0, ""
        try:
            for text in jobs.get_log(self.launch.id, replicas[0], timeout=seconds) if replicas else ():
                *lines, partial = (partial + text).split("\n")
                for line in lines:
                    if (number := number + 1) > seen.get(replicas[0], 0):
                        seen[replicas[0]] = number
                        show(line)
                if time.monotonic() > deadline:
                    break
        except (RequestException, RuntimeError, UnicodeDecodeError):
            pass  # The stream timed out, or the worker has no log yet.
        return number > 0


def _worker_number(replica: str) -> tuple[int, str]:
    """A replica is named JOB-NUMBER-RANDOM."""
    found = re.search(r"-(\d+)-\w+$", replica)
    return int(found[1]) if found else 0, replica


@contextmanager
def _api_errors(what: str) -> Iterator[None]:
    try:
        yield
    except TandemError:
        raise
    except (ValueError, WorkspaceError) as error:
        raise InputError(f"Lepton did not {what}: {error}") from None
    except (RuntimeError, RequestException) as error:
        raise RunError(f"Lepton did not {what}: {reason_of(error)}") from None


LAUNCHER, JOB = LeptonLauncher, LeptonJobHandle
