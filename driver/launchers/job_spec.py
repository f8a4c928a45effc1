"""What the nodes of a launched job are told. It holds no secret, and is stored, so its fields keep their names."""

import hashlib
import json
import re
import secrets
from dataclasses import asdict, dataclass, field
from pathlib import Path

NODE_ARGUMENTS = ("-P", "-m", "driver.launchers.node")
"""Python's arguments on every node. The spec's text or its file's path follows, and PYTHONPATH is `spec.code`."""
RANK_VARIABLE, HOSTS_VARIABLE = "TANDEM_NODE_RANK", "TANDEM_NODE_HOSTS"
"""A launcher sets these on each of several nodes: its index, and all nodes' names with spaces between them."""
KEY_VARIABLE = "TANDEM_NODE_KEY"
"""Holds the key with which the nodes authenticate each other. Without it, they read the ControlDir's."""
UNFINISHED = 75
"""The nodes' exit status when the run should be resumed in another allocation."""


def new_tag() -> str:
    return secrets.token_hex(3)


@dataclass(frozen=True)
class JobSpec:
    service: str
    name: str
    nodes: int
    port: int
    join_seconds: float
    arguments: list[str]
    """The arguments of `tandem run`, or a script and its arguments."""
    code: str
    """The folder of the staged copy of Tandem."""
    workdir: str
    env: dict[str, str]
    run_dir: str | None = None
    """The run's folder on the nodes. A script has none."""
    saves: bool = False
    """Whether the work leaves a checkpoint if it is cut short."""
    ranks_per_node: int | None = None
    pip: list[str] = field(default_factory=list)
    apt: list[str] = field(default_factory=list)
    idle_seconds: float = 0
    """How long the nodes wait for a new spec after a failure."""
    seconds: float | None = None
    """The time after which the nodes checkpoint and exit. None if the service signals that itself."""
    goes_on: bool = True
    """Whether the service starts the job again after its time limit or the loss of a node."""
    id: str = field(default_factory=new_tag)

    @property
    def staged_dir(self) -> Path:
        return Path(self.code).parent

    def text(self, indent: int | None = None) -> str:
        """Returns JSON without `$`, which Kubernetes would expand, and without raw control characters."""
        return json.dumps(asdict(self), indent=indent).replace("$", "\\u0024")

    @classmethod
    def read(cls, text: str) -> "JobSpec":
        return cls(**json.loads(text))


def job_name(nodes: int, group: str, name: str, tag: str, max_length: int) -> str:
    """Returns a name that every service takes. If it has to be cut, a hash of the whole keeps it unique."""
    front, middle = f"n{nodes}", re.sub(r"[^a-z0-9]+", "-", f"{group}-{name}".lower()).strip("-")
    if len(middle) > (space := max_length - len(front) - len(tag) - 2):
        digest = hashlib.sha256(f"{group}\0{name}".encode(errors="surrogatepass")).hexdigest()[:6]
        middle = f"{middle[: space - 7].rstrip('-')}-{digest}"
    return "-".join(filter(None, [front, middle, tag]))


def port_for(name: str) -> int:
    """Returns a port below the kernel's ephemeral range."""
    return 20000 + int(hashlib.sha256(name.encode()).hexdigest(), 16) % 10000
