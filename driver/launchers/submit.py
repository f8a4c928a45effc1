"""`--on SERVICE`: checks a run or a script, stages its files, submits it, and follows its log."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from driver.cluster.job_environment import job_environment
from driver.display.terminal import job_progress, show, stage
from driver.launchers.base import Launcher, LaunchRecord, launcher_module
from driver.launchers.job_spec import JobSpec, job_name, new_tag, port_for
from driver.launchers.site import load_site
from driver.preflight import checks, dry_run
from driver.preflight.data import names_something
from driver.preflight.weights import download_served
from driver.prepare.conversion import download
from driver.settings import dotenv_file
from driver.settings.load import RunRequest, parse
from driver.staging import code_source
from driver.staging.relocation import paths_in, python_path_entries, relocated, without_python_path
from driver.staging.snapshot import CODE, Snapshot, holds_tandem
from tandem.config.schema import ClusterConfig, Config
from tandem.run import secrets
from tandem.run.folder import RunFolder
from tandem.system import paths
from tandem.system.environment import REWARD_KEY, SERVER_KEY, forwarded
from tandem.system.errors import STOPPED, InputError, MissingPackage
from tandem.system.messages import count
from tandem.system.processes import user_name

MACHINE_SPECIFIC = re.compile(r"_OFFLINE$|_IFNAME$|_IB_")
FORWARDED_SECRETS = ("HF_TOKEN", "WANDB_API_KEY", REWARD_KEY, SERVER_KEY)
"""Of the shell's secrets, only these go to someone else's machines without being asked for."""


@dataclass(frozen=True)
class Destination:
    service: str
    site_file: Path | None
    site_flags: Mapping[str, str]
    dry_run: bool = False
    as_json: bool = False
    detach: bool = False


def launch_run(to: Destination, arguments: Sequence[str], adapt: Callable[[RunRequest], RunRequest]) -> int:
    if _is_extra_srun_task(to):
        return 0
    submission = _Submission(to)
    request = adapt(parse(submission.with_experiment(arguments)))
    return submission.run(replace(request, config=relocated(request.config, submission.fetched, submission.fetched)))


def launch_script(to: Destination, cluster: ClusterConfig, ranks_per_node: int | None, words: Sequence[str]) -> int:
    return 0 if _is_extra_srun_task(to) else _Submission(to).script(cluster, ranks_per_node, words)


def _is_extra_srun_task(to: Destination) -> bool:
    """Under `srun tandem ...`, the first task starts all nodes, and the other tasks have nothing to do."""
    return to.service == "slurm" and os.environ.get("SLURM_PROCID", "0") != "0"


class _Submission:
    def __init__(self, to: Destination) -> None:
        self._to, self._site = to, load_site(to.service, to.site_file, to.site_flags)
        self._code = code_source.fetch(self._site.code) if self._site.code else None

    def fetched(self, path: Path | str) -> Path:
        """Maps a path in the current folder to the same path in the fetched `code`, if it is there."""
        if self._code and (whole := paths.absolute(path)).is_relative_to(here := paths.absolute(".")):
            return theirs if names_something(theirs := self._code / whole.relative_to(here)) else Path(path)
        return Path(path)

    def with_experiment(self, arguments: Sequence[str]) -> Sequence[str]:
        if self._code and arguments and arguments[0].lower().endswith((".yaml", ".yml")):
            return [str(self.fetched(arguments[0])), *arguments[1:]]
        return arguments

    def run(self, request: RunRequest) -> int:
        config, to = request.config, self._to
        if config.cluster.address:
            raise InputError(f"--on {to.service} starts a cluster of its own, so it can't go with cluster.address.")
        self._open(config.cluster, config.env)
        checked = self._check(request)
        if checked and checked.finished and not to.dry_run:
            show("\n".join(checked.notes))
            return 0
        there = self._stage_run(config)
        spec = self._job_spec(config.run.dir.name, replace(request, config=there).arguments(), there.run.workdir)
        spec = self._launcher.adapt(replace(spec, run_dir=str(there.run.dir), saves=not config.eval.only), config)
        credentials = self._secrets(config.env) | request.secrets
        if to.dry_run:
            env = job_environment(config, checked.layout, None, [], spec.env) if checked else config.env
            env = spec.env | {name: value for name, value in env.items() if name != "PYTHONPATH"}
            files = self._launcher.files(spec, self._snapshot, credentials)
            entrypoint = ["python", "-m", "driver.execute", *spec.arguments]
            dry_run.print_run(there, checked, entrypoint, env, files, as_json=to.as_json)
            return 0

        for note in request.notes:
            show(note)
        if checked and self._launcher.shares_disk and not config.random_weights:
            download(checked.model, stage)  # That costs no GPU time here, and the nodes may not reach the Hub.
            download_served(checked, stage)
        launch = self._attach(config.run.dir, spec, credentials) or self._submit(spec, credentials)
        launch.save(config.run.dir)
        folder = RunFolder(config.run.dir).quoted
        hint = f"See `tandem status {folder}`, `tandem logs -f {folder}` and `tandem stop {folder}`."
        return self._follow(launch, hint)

    def script(self, cluster: ClusterConfig, ranks_per_node: int | None, words: Sequence[str]) -> int:
        self._open(cluster, {})
        script, workdir = paths.absolute(self.fetched(words[0])), self.fetched(paths.absolute("."))
        if not self._snapshot.is_persistent(script):
            self._snapshot.add(script)
            self._snapshot.add_code(script.parent)
        self._snapshot.add_folder(workdir)
        base = self._launcher.staged_at(self._snapshot)
        # Where the nodes see the current folder, the script reads and writes there, as it would without a launcher.
        workdir = paths.absolute(".") if self._launcher.shares_disk else self._snapshot.path_on_nodes(base, workdir)
        spec = self._job_spec(script.stem, [str(self._snapshot.path_on_nodes(base, script)), *words[1:]], workdir)
        spec = self._launcher.adapt(replace(spec, ranks_per_node=ranks_per_node), None)
        if not self._to.dry_run:
            hint = f"To end it early, cancel it on {self._to.service.title()}."
            return self._follow(self._submit(spec, self._secrets({})), hint)
        files = self._launcher.files(spec, self._snapshot, self._secrets({}))
        if self._to.as_json:
            print(json.dumps({"env": spec.env, "entrypoint": spec.arguments, "files": files}, indent=2))
        else:
            dry_run.print_files(files)
        show(dry_run.CLOSING_LINE)
        return 0

    def _open(self, cluster: ClusterConfig, env: Mapping[str, str]) -> None:
        launcher: Launcher = launcher_module(self._to.service).LAUNCHER(self._site, cluster)
        self._launcher = launcher
        tandem = self._code if self._code and holds_tandem(self._code) else paths.CODE_ROOT
        snapshot = Snapshot(tandem, shares_disk=launcher.shares_disk, persistent_dirs=launcher.persistent_dirs)
        for folder in [*map(self.fetched, self._site.folders), *filter(None, [self._code])]:
            snapshot.add(folder)
        entries = [each for each in map(self.fetched, python_path_entries({**os.environ, **env})) if each != tandem]
        # An entry of `env` that is not on this machine may be on the nodes.
        self._snapshot, self._libraries = snapshot, [each for each in entries if each.is_dir() or "PYTHONPATH" in env]
        for entry in filter(Path.is_dir, self._libraries):
            snapshot.add_code(entry)

    def _check(self, request: RunRequest) -> checks.CheckedRun | None:
        """Returns None if this machine lacks the files or packages for a check. The job checks again in any case."""
        config, launcher, site = request.config, self._launcher, self._site
        os.environ.update({name: value for name, value in (config.env | request.secrets).items() if name[:3] == "HF_"})
        if launcher.shares_disk:
            RunFolder(config.run.dir).check_usable()
        else:
            request = replace(request, config=self._on_service_storage(config))
            named = [*chain(*paths_in(config)), *filter(None, [request.config.checkpoint.load])]
            if unseen := [path for path in named if self._snapshot.is_persistent(path) and not names_something(path)]:
                show(f"{unseen[0]} is on {self._to.service.title()}'s storage, so only the job can check the run.")
                return None
        try:
            nodes = [launcher.node()] * config.cluster.nodes
            return checks.check(request, lambda: nodes, dry_run=self._to.dry_run, runs_here=False)
        except MissingPackage as error:
            if not (site.pip or getattr(site, "image", None) or getattr(site, "python", None)):
                raise
            show(f"{error}. The nodes may have it, so only the job can check the run.")
            return None

    def _stage_run(self, config: Config) -> Config:
        """Adds the run's files to the snapshot, and returns the settings with paths as the nodes see them."""
        self._snapshot.add_user_code(config)
        config = without_python_path(config)  # The spec has it. As a setting, each new copy would restart the servers.
        if not self._launcher.shares_disk:
            self._snapshot.add_data(config)
        staged = partial(self._snapshot.path_on_nodes, self._launcher.staged_at(self._snapshot))
        if self._launcher.shares_disk:
            return relocated(config, code=staged, data=lambda path: path)
        return self._on_service_storage(relocated(config, code=staged, data=staged))

    def _on_service_storage(self, config: Config) -> Config:
        """Moves `run.dir` and `checkpoint.load` there. Users stay apart, as do one user's folders of the same name."""
        if not self._snapshot.is_persistent(folder := config.run.dir):
            suffix = "" if folder.parent == paths.absolute("runs") else f"-{RunFolder(folder).key[:6]}"
            folder = self._launcher.runs / user_name() / f"{folder.name}{suffix}"
        return config.with_changes("run", dir=folder).with_changes("checkpoint", load=self._load_path_there(config))

    def _load_path_there(self, config: Config) -> Path | None:
        """Returns `checkpoint.load` on the nodes. It may name an earlier launch by its local run folder."""
        if (start := config.checkpoint.load) is None or self._snapshot.is_persistent(start):
            return start
        if (earlier := LaunchRecord.of(start)) and earlier.service == self._to.service and earlier.run_dir:
            return Path(earlier.run_dir)
        service = self._to.service.title()
        raise InputError(f"checkpoint.load has to be on {service}'s storage, in {self._launcher.runs}.")

    def _job_spec(self, name: str, arguments: list[str], workdir: Path) -> JobSpec:
        site, launcher = self._site, self._launcher
        name = job_name(launcher.cluster.nodes, site.group, site.name or name, new_tag(), launcher.max_name_length)
        from_file = dotenv_file.read()
        env = {
            name: value
            for name, value in forwarded(os.environ).items()
            if name not in from_file
            if launcher.shares_disk or not (value.startswith(("/", "~")) or MACHINE_SPECIFIC.search(name))
        }
        base = launcher.staged_at(self._snapshot)
        entries = [str(self._snapshot.path_on_nodes(base, each) if each.is_dir() else each) for each in self._libraries]
        libraries = {"PYTHONPATH": os.pathsep.join(entries)} if entries else {}
        return JobSpec(
            service=self._to.service,
            name=name,
            nodes=launcher.cluster.nodes,
            port=site.port or port_for(name),
            join_seconds=site.join_minutes * 60,
            arguments=arguments,
            code=str(base / CODE),
            workdir=str(workdir),
            env={"TANDEM_HOME": str(launcher.home)} | env | libraries | site.env,
            pip=list(site.pip),
            apt=list(site.apt),
        )

    def _secrets(self, overridden: Mapping[str, str]) -> dict[str, str]:
        shell = secrets.in_shell(os.environ)
        from_file = {name: value for name, value in dotenv_file.for_the_job().items() if name not in overridden}
        if self._launcher.shares_disk:
            return from_file | shell
        from huggingface_hub import get_token

        logged_in = {"HF_TOKEN": token} if (token := get_token()) else {}
        chosen = logged_in | from_file | {name: value for name, value in shell.items() if name in FORWARDED_SECRETS}
        return {name: value for name, value in chosen.items() if not name.startswith(("MODAL_", "LEPTON_"))}

    def _attach(self, run_dir: Path, spec: JobSpec, credentials: Mapping[str, str]) -> LaunchRecord | None:
        earlier, folder = LaunchRecord.of(run_dir), RunFolder(run_dir)
        if earlier and earlier.service == spec.service:
            if attached := self._launcher.attach(earlier, spec, self._snapshot, credentials):
                show(f"Staged the code again, and attached to {spec.service.title()} job {earlier.id}.")
                return attached
            if (status := earlier.job().status()).alive:
                raise InputError(
                    f"The run has {spec.service.title()} job {earlier.id} already ({status.detail}). Watch it with "
                    f"`tandem logs -f {folder.quoted}`, or end it with `tandem stop {folder.quoted}`."
                )
        folder.check_no_job()
        return None

    def _submit(self, spec: JobSpec, credentials: Mapping[str, str]) -> LaunchRecord:
        launch = self._launcher.submit(spec, self._snapshot, credentials)
        rows = {"nodes": spec.nodes, **self._launcher.summary(), "run folder": spec.run_dir}
        rows |= {"code": f"{spec.staged_dir}{f', from commit {self._code.name}' if self._code else ''}"}
        rows |= {"secrets": count(len(credentials), "variable") if credentials else None, **launch.details}
        show(f"Submitted {spec.name} as {spec.service.title()} job {launch.id}.")
        show("\n".join(f"  {key:12}{value}" for key, value in rows.items() if value and not key.startswith("_")))
        return launch

    def _follow(self, launch: LaunchRecord, hint: str) -> int:
        if self._to.detach:
            show(hint)
            return 0
        try:
            with job_progress() as show_line:
                return launch.job().follow(show_line)
        except KeyboardInterrupt:
            show(f"The job keeps running. {hint}")
            return STOPPED
