"""Reads a run's state and progress from its folder alone."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tandem.run import checkpoints, heartbeat, metrics
from tandem.run.batch_files import last_step
from tandem.run.folder import RunFolder
from tandem.system import paths
from tandem.system.errors import InputError
from tandem.system.publish import write_file


@dataclass(frozen=True)
class Status:
    run_dir: str
    state: str
    step: int = 0
    steps: int | None = None
    attempt: int = 0
    checkpoint_step: int = 0
    journal_step: int = 0
    error: str | None = None
    lost_fraction: float | None = None
    """The fraction of the run's time that faults have cost."""
    user: str | None = None
    gpus: float = 0
    job_pid: int | None = None
    job_host: str | None = None
    session_pid: int | None = None
    trainer_pids: list[int] = field(default_factory=list)
    standby_pids: list[int] = field(default_factory=list)
    servers: list[dict[str, Any]] = field(default_factory=list)
    idle_seconds_left: int | None = None
    """The time until the servers are freed, while they wait for a job."""
    on_cluster: bool = False
    """Whether any process of the run is alive, or its job is in a queue."""
    launch: dict[str, str] | None = None
    """The `service`, `id`, `name` and `state` of its job on Slurm, Modal or Lepton."""


def status_of(folder: RunFolder, *, with_lost_fraction: bool = False) -> Status:
    """`with_lost_fraction` reads all of `metrics.jsonl`, which takes long in a long run."""
    if not (record := folder.record()):
        raise InputError(f"{folder.path} holds no Tandem run. `tandem status` lists the runs that are on a cluster.")
    # live/warden.json is the idle reaper's heartbeat.
    job, session, reaper = (heartbeat.read(folder.heartbeat(name)) or {} for name in ("job", "session", "warden"))
    ranks, servers = _numbered(folder, "trainer"), _numbered(folder, "server")
    if record["state"] in ("starting", "running") and not job:
        record = folder.record()  # The job may have finished between the two reads.
        if record["state"] in ("starting", "running"):
            record |= {"state": "failed", "error": "The job was killed, or its cluster is gone."}
    versions = session.get("versions", {})
    servers += [{"url": url, "pid": None, "gpus": 0} for url in session.get("attached", [])]
    return Status(
        run_dir=str(folder.path),
        state=record["state"],
        step=record.get("step", 0),
        steps=record.get("steps"),
        attempt=record.get("attempt", 0),
        checkpoint_step=checkpoints.latest_step(folder.checkpoints),
        journal_step=last_step(folder.rollouts),
        error=record.get("error"),
        lost_fraction=_lost_fraction(folder, record.get("attempts", [])) if with_lost_fraction else None,
        user=record.get("user"),
        gpus=sum(each["gpus"] for each in ranks + servers),
        job_pid=job.get("pid"),
        job_host=job.get("host"),
        session_pid=session.get("pid"),
        trainer_pids=[rank["pid"] for rank in ranks],
        standby_pids=[standby["pid"] for standby in _numbered(folder, "standby")],
        servers=[{"url": s["url"], "pid": s["pid"], "weight_version": versions.get(s["url"])} for s in servers],
        idle_seconds_left=None if job else reaper.get("idle_seconds_left"),
        on_cluster=bool(job or session or reaper or ranks or servers),
    )


def register(folder: RunFolder) -> None:
    """Records the run in TANDEM_HOME, so that `tandem status` finds it."""
    (paths.home() / "runs").mkdir(parents=True, exist_ok=True)
    write_file(paths.home() / "runs" / folder.key, bytes(folder.path))


def registered() -> list[RunFolder]:
    """Lists the runs that were started with this TANDEM_HOME and still exist."""
    entries = (paths.home() / "runs").glob("[!.]*")
    folders = [RunFolder(Path(entry.read_text(errors="surrogateescape"))) for entry in entries]
    return sorted((folder for folder in folders if folder.record_file.exists()), key=lambda folder: folder.path)


def ended_on_purpose(attempts: list[dict[str, Any]]) -> set[int]:
    return {each["number"] for each in attempts if each.get("end", "").startswith(("Stopped", "Finished"))}


def _lost_fraction(folder: RunFolder, attempts: list[dict[str, Any]]) -> float | None:
    return metrics.lost_fraction(metrics.read(folder.metrics), ended_on_purpose(attempts))


def _numbered(folder: RunFolder, kind: str) -> list[heartbeat.Facts]:
    files = sorted(folder.live.glob(f"{kind}-*"), key=lambda path: (len(path.name), path.name))
    return list(filter(None, map(heartbeat.read, files)))
