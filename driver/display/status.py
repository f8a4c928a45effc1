"""A run's status, for people."""

from tandem.run.status import Status
from tandem.system.messages import count


def describe(status: Status) -> str:
    lines = [f"{status.run_dir}: {status.state}, at step {status.step}{f' of {status.steps}' if status.steps else ''}"]
    if status.attempt:
        lines[0] += f", attempt {status.attempt}"
        lines.append(
            f"  saved    checkpoint at step {status.checkpoint_step}, journal up to step {status.journal_step}"
        )
    if launch := status.launch:
        lines.append(f"  {launch['service']:9}job {launch['id']}, {launch['name']}: {launch['state']}")
    if status.error:
        lines.append(f"  error    {status.error}")
    if status.on_cluster and status.user:
        waiting = "" if status.idle_seconds_left is None else f", for {status.idle_seconds_left / 60:.0f} min more"
        lines.append(f"  holds    {count(status.gpus, 'GPU')}, started by {status.user}{waiting}")
    if status.job_pid:
        lines.append(f"  job      process {status.job_pid} on {status.job_host}")
    if status.trainer_pids:
        lines.append(f"  trainer  {_processes(status.trainer_pids)}")
    if status.session_pid:
        lines.append(f"  session  {_processes([status.session_pid])}")
    for server in status.servers:
        weights = f"serving weights {server['weight_version']}" if server["weight_version"] else "not serving"
        whose = _processes([server["pid"]]) if server["pid"] else "someone else's"
        lines.append(f"  server   {whose} at {server['url']}, {weights}")
    return "\n".join(lines)


def _processes(pids: list[int]) -> str:
    return f"{'process' if len(pids) == 1 else 'processes'} {', '.join(map(str, pids))}"
