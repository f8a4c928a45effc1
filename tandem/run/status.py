"""What a run is doing and what it holds, read from its folder alone."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tandem.run import checkpoints, heartbeat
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
    user: str | None = None
    gpus: float = 0
    job_pid: int | None = None
    job_host: str | None = None
    session_pid: int | None = None
    trainer_pids: list[int] = field(default_factory=list)
    servers: list[dict[str, Any]] = field(default_factory=list)
    idle_seconds_left: int | None = None
    """Until the servers are freed, while they wait for a job."""
    on_cluster: bool = False
    """Some process of the run is alive, or its job is in a queue."""
    launch: dict[str, str] | None = None
    """Its job's `service`, `id`, `name` and `state` there."""


def status_of(folder: RunFolder) -> Status:
    if not (record := folder.record()):
        raise InputError(f"{folder.path} holds no Tandem run. `tandem status` lists the runs that are on a cluster.")
    job, session, warden = (heartbeat.read(folder.heartbeat(name)) or {} for name in ("job", "session", "warden"))
    ranks, servers = _numbered(folder, "trainer"), _numbered(folder, "server")
    state, error = record["state"], record.get("error")
    if state in ("starting", "running") and not job:
        record = folder.record()  # It may have ended well just now.
        state, error = record["state"], record.get("error")
        if state in ("starting", "running"):
            state, error = "failed", "The job was killed, or its cluster is gone."
    versions = session.get("versions", {})
    servers += [{"url": url, "pid": None, "gpus": 0} for url in session.get("attached", [])]
    return Status(
        run_dir=str(folder.path),
        state=state,
        step=record.get("step", 0),
        steps=record.get("steps"),
        attempt=record.get("attempt", 0),
        checkpoint_step=checkpoints.latest_step(folder.checkpoints),
        journal_step=last_step(folder.rollouts),
        error=error,
        user=record.get("user"),
        gpus=sum(each["gpus"] for each in ranks + servers),
        job_pid=job.get("pid"),
        job_host=job.get("host"),
        session_pid=session.get("pid"),
        trainer_pids=[rank["pid"] for rank in ranks],
        servers=[{"url": s["url"], "pid": s["pid"], "weight_version": versions.get(s["url"])} for s in servers],
        idle_seconds_left=None if job else warden.get("idle_seconds_left"),
        on_cluster=bool(job or session or warden or ranks or servers),
    )


def register(folder: RunFolder) -> None:
    """Lets `tandem status` find the run."""
    (paths.home() / "runs").mkdir(parents=True, exist_ok=True)
    write_file(paths.home() / "runs" / folder.key, bytes(folder.path))


def registered() -> list[RunFolder]:
    """The runs that were started from this home and still exist."""
    entries = (paths.home() / "runs").glob("[!.]*")
    folders = [RunFolder(Path(entry.read_text(errors="surrogateescape"))) for entry in entries]
    return sorted((folder for folder in folders if folder.record_file.exists()), key=lambda folder: folder.path)


def _numbered(folder: RunFolder, kind: str) -> list[heartbeat.Facts]:
    files = sorted(folder.live.glob(f"{kind}-*"), key=lambda path: (len(path.name), path.name))
    return list(filter(None, map(heartbeat.read, files)))
