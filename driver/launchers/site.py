"""A site's settings: one file, then the variables that Slurm's users set, then flags such as `--slurm.partition`."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from driver.settings.load import describe_problem
from tandem.config.documents import read_document
from tandem.config.kinds import Folder, Interpreter, Section, from_json, words_of
from tandem.system import paths
from tandem.system.environment import URL_WITH_LOGIN, check_variables, is_secret
from tandem.system.errors import InputError, did_you_mean
from tandem.system.hidden_values import MAY_BE_SECRET, is_harmless

SLURM_VARIABLES = {
    "PARTITION": "partition",
    "ACCOUNT": "account",
    "TIME_LIMIT": "time",
    "NUM_GPUS": "gpus",
    "CPUS_PER_TASK": "cpus",
    "MEM": "memory",
    "EXCLUDE": "exclude",
    "JOB_NAME": "name",
    "OUTPUT_DIR": "log_dir",
    "MASTER_PORT": "port",
}


def _matching(pattern: str, form: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"should {form}")
        return text

    return AfterValidator(check)


Word = Annotated[str, _matching(r"[\w.,:+/@=\[\]|&*()-]+", "be one word, without spaces, quotes or $")]
SlurmTime = Annotated[str, _matching(r"\d+(-\d+)?(:\d+){0,2}", "look like 90 (minutes), 4:00:00 or 2-00:00:00")]
SlurmSize = Annotated[str, _matching(r"(?i)\d+([KMGT]B?)?", "look like 200G")]
Option = Annotated[str, _matching(r"--[a-z][a-z-]*(=.+)?", "look like --constraint=ib")]
Pip = Annotated[str, _matching(r"[^-\s].*", "name a package, and no option")]
Apt = Annotated[str, _matching(r"[a-z0-9][\w.+:=~-]*", "name a package")]
RemotePath = Annotated[str, _matching(r"(/[\w.+-]+)+", "be an absolute path of plain names")]
Words = BeforeValidator(words_of)


class Service(Section):
    name: str | None = None
    """The middle of the job's name, as in `n4-GROUP-NAME-TAG`. Defaults to the name of the run's folder."""
    group: str = "tandem"
    """Comes before it."""
    code: str | None = None
    """A git URL or `hf://OWNER/NAME`, with any `@REVISION`, that stands for the current folder."""
    folders: Annotated[tuple[Folder, ...], Words] = ()
    """Local files and folders to stage whole, beside the code."""
    pip: Annotated[tuple[Pip, ...], Words] = ()
    """Packages to add."""
    apt: Annotated[tuple[Apt, ...], Words] = ()
    """Debian packages to add. They need a container in which the job is root."""
    env: Annotated[dict[str, str], BeforeValidator(lambda value: check_variables(from_json(value)))] = {}
    """Variables for every process on every node, such as the site's `NCCL_*`. The run's `env` wins."""
    port: int | None = Field(None, ge=1024, le=65535)
    """Where the nodes meet, on the first. Defaults to one that follows from the job's name."""
    join_minutes: float = Field(15, gt=0)
    """The longest wait for all nodes to start and join."""


class SlurmSite(Service):
    partition: Word | None = None
    """Or `PARTITION`."""
    account: Word | None = None
    """Or `ACCOUNT`."""
    qos: Word | None = None
    """The quality of service."""
    time: SlurmTime | None = None
    """Or `TIME_LIMIT`. Defaults to the partition's."""
    gpus: int | None = Field(None, ge=0)
    """A node's, or `NUM_GPUS`. Defaults to `cluster.gpus_per_node`, or to all that the partition's nodes have."""
    cpus: int | None = Field(None, ge=1)
    """A node's, or `CPUS_PER_TASK`. Defaults to all of an exclusive node, and otherwise to 8 a GPU."""
    memory: SlurmSize | None = None
    """A node's, or `MEM`. Defaults to all of an exclusive node."""
    exclusive: bool = True
    """Share the nodes with no other job."""
    exclude: Word | None = None
    """Nodes to avoid, or `EXCLUDE`."""
    log_dir: Folder | None = None
    """Or `OUTPUT_DIR`. Defaults to the run's `logs/`."""
    options: Annotated[tuple[Option, ...], Words] = ()
    """Further options of sbatch, such as `--constraint=ib`."""
    image: str | None = None
    """A container image for Pyxis: a `.sqsh` file, or a name in a registry."""
    mounts: Annotated[tuple[str, ...], Words] = ()
    """`SOURCE:TARGET` for it. The folders that the run names are mounted anyway."""
    python: Interpreter | None = None
    """The interpreter on the nodes. Defaults to the submitter's, or to the image's `python`."""
    requeue: bool | None = None
    """Go on in a new allocation. Defaults to true, unless it evaluates, or partition, QOS or name say `debug`."""
    max_requeues: int = Field(50, ge=0)
    """How often."""
    grace_minutes: float = Field(10, gt=0)
    """How long before the time limit the run begins to leave. It is at most a quarter of `slurm.time`."""


class ModalSite(Service):
    gpu: str | None = None
    """A node's, such as `L4` or `H100:8`. Defaults to `cluster.hardware` or H100, and in a cluster to whole nodes."""
    cpus: float | None = Field(None, gt=0)
    """A node's cores. Defaults to 4 a GPU."""
    memory_gib: float | None = Field(None, gt=0)
    """A node's. Defaults to 32 a GPU."""
    rdma: bool = True
    """Between the nodes of a cluster."""
    hours: float = Field(24, ge=1 / 3600, le=24)
    """Of one attempt. Modal allows no more than 24."""
    grace_minutes: float = Field(15, gt=0)
    """How long before that the run begins to leave. It is at most a quarter of `modal.hours`."""
    retries: int = Field(10, ge=0, le=10)
    """How many further attempts go on with a run that ran out of time or lost a node."""
    secrets: Annotated[tuple[Word, ...], Words] = ()
    """Named secrets of your workspace."""
    volumes: Annotated[str, _matching(r"[\w.-]{1,50}", "be a short, plain name")] = "tandem"
    """How the volumes' names begin. They end in `-models`, `-data`, `-runs` and `-checkpoints`."""
    root: RemotePath = "/tandem"
    """They are mounted in this folder."""
    image: Word = "nvidia/cuda:13.0.1-devel-ubuntu24.04"
    """The image to which Python and `image/requirements.txt` are added."""


class LeptonSite(Service):
    image: Word | None = None
    """Required. `image/Dockerfile` makes one."""
    shape: Word | None = None
    """Required. A node's resource shape, such as `gpu.8xh100-sxm`."""
    mounts: Annotated[tuple[str, ...], Words] = ()
    """Required. `PATH:MOUNT_PATH:VOLUME`, such as `/team:/mnt/team:node-nfs:shared`."""
    storage: RemotePath | None = None
    """Holds models, data and runs. Defaults to `tandem/` in the first mount."""
    node_group: str | None = None
    """By name."""
    python: str = "python"
    """The interpreter in the image."""
    pull_secrets: Annotated[tuple[Word, ...], Words] = ()
    """For a private image."""
    secrets: Annotated[tuple[Word, ...], Words] = ()
    """From Lepton's store, as `NAME` or `VARIABLE=NAME`."""
    upload_secrets: bool = False
    """Put those of your shell, `.env` and settings that the store lacks into it, as private ones."""
    priority: int | None = Field(None, ge=1, le=9)
    """In the queue, where 9 is the highest."""
    can_preempt: bool = False
    """It may take the nodes of a job with a lower priority."""
    can_be_preempted: bool = False
    """It may lose its own."""
    visibility: Literal["public", "private"] | None = None
    """Within the workspace."""
    shared_memory_mib: int | None = Field(None, ge=0)
    """Of `/dev/shm`, where Ray keeps batches."""
    retries: int = Field(2, ge=0)
    """How often Lepton starts a job again that lost a node. A run that fails by itself is not repeated."""


SERVICES: dict[str, type[Service]] = {"slurm": SlurmSite, "modal": ModalSite, "lepton": LeptonSite}


def split_site_flags(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Values by `service.key`, and all other arguments."""
    flags, others, words = {}, [], list(arguments)
    while words:
        flag, equals, value = (word := words.pop(0)).removeprefix("--").partition("=")
        if word.startswith("--") and flag.partition(".")[0] in SERVICES and "." in flag:
            flags[flag] = value if equals else words.pop(0) if words and not words[0].startswith("--") else "true"
        else:
            others.append(word)
    return flags, others


def load_site(service: str, file: Path | None, flags: Mapping[str, str]) -> Service:
    if service not in SERVICES:
        raise InputError(f"--on takes {', '.join(SERVICES)}, not {service!r}.{did_you_mean(service, SERVICES)}")
    values = _from_file(service, file)
    if service == "slurm":
        values |= {key: os.environ[name] for name, key in SLURM_VARIABLES.items() if os.environ.get(name)}
    for flag, value in flags.items():
        section, _, key = flag.partition(".")
        if section != service:
            raise InputError(f"--{flag} is for --on {section}, and this is --on {service}.")
        if key.startswith("env."):
            values["env"] = dict(values.get("env") or {}) | {key.removeprefix("env."): value}
        else:
            values[key.replace("-", "_")] = None if value == "null" else value
    return _validate(service, {key: value for key, value in values.items() if value is not None})


def _from_file(service: str, file: Path | None) -> dict[str, Any]:
    usual = [Path("site.yaml"), paths.home() / "site.yaml"]
    if not (chosen := file or os.environ.get("TANDEM_SITE") or next(filter(Path.is_file, usual), None)):
        return {}
    document = read_document(path := paths.absolute(chosen), "`slurm:`")
    for name, section in document.items():
        if name not in SERVICES or not isinstance(section, dict | None):
            raise InputError(
                f"{path}: `{name}` should be a section named {', '.join(SERVICES)}, with its keys under it, indented."
            )
    return dict(document.get(service) or {})


def _validate(service: str, values: dict[str, Any]) -> Service:
    known = SERVICES[service].model_fields
    for key in values.keys() - known.keys():
        hint = did_you_mean(f"{service}.{key}", (f"{service}.{name}" for name in known))
        raise InputError(f"Unknown setting {service}.{key}.{hint or ' See `tandem settings`.'}")
    for key in values.keys() - {"env"}:
        if URL_WITH_LOGIN.search(json.dumps(values[key], default=str).replace("ssh://git@", "")):
            raise InputError(f"{service}.{key} can't hold a login, which anyone could read in the job.")
    try:
        site = SERVICES[service].model_validate(values)
    except pydantic.ValidationError as error:
        raise InputError("\n".join(_describe(service, problem) for problem in error.errors())) from None
    if secret := next(
        (
            name
            for name, value in site.env.items()
            if is_secret(name, value) or (MAY_BE_SECRET.search(name) and not is_harmless(name, value))
        ),
        None,
    ):
        raise InputError(f"{service}.env can't hold the secret {secret}. Set it in your shell or in .env.")
    return site


def _describe(service: str, problem: Any) -> str:
    key = problem["loc"][0]
    if key == "env":  # It may hold a secret.
        return f"{service}.env should hold `NAME: value` lines."
    names = [name for name, each in SLURM_VARIABLES.items() if (service, each) == ("slurm", key) and name in os.environ]
    return describe_problem({**problem, "loc": (service, key)}) + "".join(f" {name} sets it." for name in names)
