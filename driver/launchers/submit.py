"""`--on SERVICE`: check, stage, submit, follow."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse
from pathlib import Path

from driver.cluster.job_environment import job_environment
from driver.display.terminal import job_progress, show, stage
from driver.launchers.order import JobSpec, job_name, new_tag, port_for
from driver.launchers.service import Launch, Launcher, module_of
from driver.launchers.site import load_site
from driver.preflight import checks, dry_run
from driver.preflight.data import matching, names_something
from driver.prepare.conversion import download
from driver.settings import dotenv_file
from driver.settings.load import Request, parse
from driver.staging import code_source
from driver.staging.relocation import paths_in, relocated
from driver.staging.snapshot import CODE, Snapshot, holds_tandem
from tandem.config.schema import ClusterConfig, Config
from tandem.run import secrets
from tandem.run.folder import RunFolder
from tandem.system import paths
from tandem.system.environment import REWARD_KEY, SERVER_KEY, forwarded
from tandem.system.errors import STOPPED, InputError, MissingPackage, naming_bad_paths
from tandem.system.messages import count
from tandem.system.processes import user_name

OF_THIS_MACHINE = re.compile(r"_OFFLINE$|_IFNAME$|_IB_")
OUR_SECRETS = ("HF_TOKEN", "WANDB_API_KEY", REWARD_KEY, SERVER_KEY)
"""Of the shell's secrets, only these go to someone else's machines unasked."""


@dataclass(frozen=True)
class Destination:
    service: str
    site_file: Path | None
    site_flags: Mapping[str, str]
    dry_run: bool = False
    as_json: bool = False
    detach: bool = False


@naming_bad_paths()
def launch_run(to: Destination, arguments: Sequence[str]) -> int:
    """Returns the exit status."""
    if _is_further_task(to):
        return 0
    submission = _Submission(to)
    request = parse(submission.with_experiment(arguments))
    return submission.run(replace(request, config=relocated(request.config, submission.fetched, submission.fetched)))


@naming_bad_paths()
def launch_script(to: Destination, cluster: ClusterConfig, ranks_per_node: int | None, words: Sequence[str]) -> int:
    return 0 if _is_further_task(to) else _Submission(to).script(cluster, ranks_per_node, words)


def _is_further_task(to: Destination) -> bool:
    """Under `srun tandem ...`, the first task starts all nodes."""
    return to.service == "slurm" and os.environ.get("SLURM_PROCID", "0") != "0"


class _Submission:
    def __init__(self, to: Destination) -> None:
        self._to, self._site = to, load_site(to.service, to.site_file, to.site_flags)
        self._code = code_source.fetch(self._site.code) if self._site.code else None

    def fetched(self, path: Path | str) -> Path:
        """Fetched code stands for the current folder. What it lacks is still taken from there."""
        if self._code and (whole := paths.absolute(path)).is_relative_to(here := paths.absolute(".")):
            return theirs if names_something(theirs := self._code / whole.relative_to(here)) else Path(path)
        return Path(path)

    def with_experiment(self, arguments: Sequence[str]) -> Sequence[str]:
        if self._code and arguments and arguments[0].lower().endswith((".yaml", ".yml")):
            return [str(self.fetched(arguments[0])), *arguments[1:]]
        return arguments

    def run(self, request: Request) -> int:
        config, to = request.config, self._to
        if config.cluster.address:
            raise InputError(f"--on {to.service} starts a cluster of its own, so it can't go with cluster.address.")
        self._open(config.cluster)
        checked = self._check(request)
        if checked and checked.finished and not to.dry_run:
            show("\n".join(checked.notes))
            return 0
        there = self._stage_run(config)
        order = self._order(config.run.dir.name, replace(request, config=there).arguments(), there.run.workdir)
        order = self._launcher.adapt(replace(order, run_dir=str(there.run.dir), saves=not config.eval.only), config)
        credentials = self._secrets(config.env) | request.secrets
        if to.dry_run:
            env = job_environment(config, checked.layout, None, [], order.env) if checked else config.env
            env = order.env | {name: value for name, value in env.items() if name != "PYTHONPATH"}
            files = self._launcher.files(order, self._snapshot, credentials)
            dry_run.print_run(
                there, checked, ["python", "-m", "driver.execute", *order.arguments], env, files, as_json=to.as_json
            )
            return 0

        for note in request.notes:
            show(note)
        if checked and self._launcher.shares_disk and not config.random_weights:
            download(checked.model, stage)  # It costs no GPU here, and the nodes may not reach the Hub.
        launch = self._attach(config.run.dir, order, credentials) or self._submit(order, credentials)
        launch.save(config.run.dir)
        folder = RunFolder(config.run.dir).quoted
        return self._follow(
            launch, f"See `tandem status {folder}`, `tandem logs -f {folder}` and `tandem stop {folder}`."
        )

    def script(self, cluster: ClusterConfig, ranks_per_node: int | None, words: Sequence[str]) -> int:
        self._open(cluster)
        script, workdir = paths.absolute(self.fetched(words[0])), self.fetched(paths.absolute("."))
        if not self._is_lasting(script):
            self._snapshot.add(script)
            self._snapshot.add_code(script.parent)
        self._snapshot.add_folder(workdir)
        base = self._launcher.staged_at(self._snapshot)
        # Where the nodes see the current folder, the script reads and writes there, as it would without a launcher.
        workdir = paths.absolute(".") if self._launcher.shares_disk else self._placed(base, workdir)
        order = self._order(script.stem, [str(self._placed(base, script)), *words[1:]], workdir)
        order = self._launcher.adapt(replace(order, ranks_per_node=ranks_per_node), None)
        if not self._to.dry_run:
            return self._follow(
                self._submit(order, self._secrets({})), f"It is {self._to.service.title()}'s to cancel."
            )
        files = self._launcher.files(order, self._snapshot, self._secrets({}))
        if self._to.as_json:
            print(json.dumps({"env": order.env, "entrypoint": order.arguments, "files": files}, indent=2))
        else:
            dry_run.print_files(files)
        show(dry_run.LAST_WORD)
        return 0

    def _open(self, cluster: ClusterConfig) -> None:
        self._cluster = cluster
        self._launcher: Launcher = module_of(self._to.service).LAUNCHER(self._site, cluster)
        tandem = self._code if self._code and holds_tandem(self._code) else paths.CODE_ROOT
        self._snapshot = Snapshot(tandem, shares_disk=self._launcher.shares_disk)
        for folder in self._site.folders:
            self._snapshot.add(self.fetched(folder))
        if self._code:
            self._snapshot.add(self._code)
        entries = [
            self.fetched(paths.absolute(each)) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each
        ]
        self._libraries = [entry for entry in entries if entry.is_dir() and entry not in (tandem, paths.CODE_ROOT)]
        for entry in self._libraries:
            if not self._is_lasting(entry):
                self._snapshot.add_code(entry)

    def _check(self, request: Request) -> checks.Checked | None:
        """None if this machine lacks what it takes. The job checks again in any case."""
        config, launcher, site = request.config, self._launcher, self._site
        os.environ.update({name: value for name, value in (config.env | request.secrets).items() if name[:3] == "HF_"})
        if launcher.shares_disk:
            RunFolder(config.run.dir).check_usable()
        else:
            start = self._start_there(config)
            named = [*(path for found in paths_in(config) for path in found), *filter(None, [start])]
            if unseen := [path for path in named if self._is_lasting(path) and not names_something(path)]:
                show(f"{unseen[0]} is on {self._to.service.title()}'s storage, so only the job can check the run.")
                return None
            request = replace(request, config=_with(config, self._run_dir_there(config), start))
        try:
            nodes = [launcher.node()] * config.cluster.nodes
            return checks.check(request, lambda: nodes, dry_run=self._to.dry_run, runs_here=False)
        except MissingPackage as error:
            if not (site.pip or getattr(site, "image", None) or getattr(site, "python", None)):
                raise
            show(f"{error}. The nodes may have it, so only the job can check the run.")
            return None

    def _stage_run(self, config: Config) -> Config:
        """The settings as the nodes need them."""
        snapshot, shares_disk = self._snapshot, self._launcher.shares_disk
        snapshot.add_users_code(config, is_there=self._is_lasting)
        for path in () if shares_disk else filterfalse(self._is_lasting, paths_in(config)[1]):
            for each in [path] if path.is_dir() else matching(path):
                snapshot.add(each)
        base = self._launcher.staged_at(snapshot)

        def place(path: Path) -> Path:
            return self._placed(base, path)

        there = relocated(config, place, (lambda path: path) if shares_disk else place)
        return there if shares_disk else _with(there, self._run_dir_there(config), self._start_there(config))

    def _placed(self, base: Path, path: Path) -> Path:
        return path if self._is_lasting(path) else base / Snapshot.place_of(path)

    def _is_lasting(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self._launcher.lasting))

    def _run_dir_there(self, config: Config) -> Path:
        """A workspace has other users, and one user may have two folders of a name."""
        if self._is_lasting(folder := config.run.dir):
            return folder
        suffix = "" if folder.parent == paths.absolute("runs") else f"-{RunFolder(folder).key[:6]}"
        return self._launcher.runs / user_name() / f"{folder.name}{suffix}"

    def _start_there(self, config: Config) -> Path | None:
        """`checkpoint.load` may name an earlier run as its own command did."""
        if (start := config.checkpoint.load) is None or self._is_lasting(start):
            return start
        if (earlier := Launch.of(start)) and earlier.service == self._to.service and earlier.run_dir:
            return Path(earlier.run_dir)
        raise InputError(
            f"checkpoint.load has to be on {self._to.service.title()}'s storage, in {self._launcher.runs}."
        )

    def _order(self, name: str, arguments: list[str], workdir: Path) -> JobSpec:
        site, launcher = self._site, self._launcher
        name = job_name(self._cluster.nodes, site.group, site.name or name, new_tag(), launcher.longest_name)
        from_file = dotenv_file.read()
        env = {
            name: value
            for name, value in forwarded(os.environ).items()
            if name not in from_file
            if launcher.shares_disk or not (value.startswith(("/", "~")) or OF_THIS_MACHINE.search(name))
        }
        base = launcher.staged_at(self._snapshot)
        entries = [str(self._placed(base, entry)) for entry in self._libraries]
        libraries = {"PYTHONPATH": os.pathsep.join(entries)} if entries else {}
        return JobSpec(
            service=self._to.service,
            name=name,
            nodes=self._cluster.nodes,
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
        chosen = logged_in | from_file | {name: value for name, value in shell.items() if name in OUR_SECRETS}
        return {name: value for name, value in chosen.items() if not name.startswith(("MODAL_", "LEPTON_"))}

    def _attach(self, run_dir: Path, order: JobSpec, credentials: Mapping[str, str]) -> Launch | None:
        earlier, folder = Launch.of(run_dir), RunFolder(run_dir)
        if earlier and earlier.service == order.service:
            if attached := self._launcher.attach(earlier, order, self._snapshot, credentials):
                show(f"Staged the code again, and attached to {order.service.title()} job {earlier.id}.")
                return attached
            if (standing := earlier.job().standing()).alive:
                raise InputError(
                    f"The run has {order.service.title()} job {earlier.id} already ({standing.words}). Watch it with "
                    f"`tandem logs -f {folder.quoted}`, or end it with `tandem stop {folder.quoted}`."
                )
        folder.check_no_job()
        return None

    def _submit(self, order: JobSpec, credentials: Mapping[str, str]) -> Launch:
        launch = self._launcher.submit(order, self._snapshot, credentials)
        rows = {"nodes": order.nodes, **self._launcher.summary(), "run folder": order.run_dir}
        rows |= {"code": f"{Path(order.code).parent}{f', from commit {self._code.name}' if self._code else ''}"}
        rows |= {"secrets": count(len(credentials), "variable") if credentials else None, **launch.details}
        show(f"Submitted {order.name} as {order.service.title()} job {launch.id}.")
        show("\n".join(f"  {key:12}{value}" for key, value in rows.items() if value and not key.startswith("_")))
        return launch

    def _follow(self, launch: Launch, hint: str) -> int:
        if self._to.detach:
            show(hint)
            return 0
        try:
            with job_progress() as show_line:
                return launch.job().follow(show_line)
        except KeyboardInterrupt:
            show(f"The job goes on. {hint}")
            return STOPPED


def _with(config: Config, run_dir: Path, start: Path | None) -> Config:
    return config.with_changes("run", dir=run_dir).with_changes("checkpoint", load=start)
