"""All that the nodes of a launched job are told. It holds no secret."""

import hashlib
import json
import re
import secrets
from dataclasses import asdict, dataclass, field

GO_ON = 75
"""The nodes' exit status when the work is unfinished, and should go on in another allocation."""


def new_tag() -> str:
    return secrets.token_hex(3)


@dataclass(frozen=True)
class JobSpec:
    service: str
    name: str
    """The job's."""
    nodes: int
    port: int
    join_seconds: float
    arguments: list[str]
    """Of `tandem run`, or a script and its own."""
    code: str
    """The staged Tandem."""
    workdir: str
    env: dict[str, str]
    run_dir: str | None = None
    """A script has none."""
    saves: bool = False
    """Work that is cut short leaves a checkpoint."""
    ranks_per_node: int | None = None
    pip: list[str] = field(default_factory=list)
    apt: list[str] = field(default_factory=list)
    idle_seconds: float = 0
    """How long the nodes wait for another order after a failure."""
    seconds: float | None = None
    """After which they begin to leave, unless the service tells them itself."""
    goes_on: bool = True
    """After that, or after the loss of a node."""
    id: str = field(default_factory=new_tag)

    def text(self, indent: int | None = None) -> str:
        """It has no `$`, which Kubernetes would expand, and no raw control character."""
        return json.dumps(asdict(self), indent=indent).replace("$", "\\u0024")

    @classmethod
    def read(cls, text: str) -> "JobSpec":
        return cls(**json.loads(text))


def job_name(nodes: int, group: str, name: str, tag: str, longest: int) -> str:
    """Valid on every service. What has to be cut is replaced by a hash of the whole."""
    front, middle = f"n{nodes}", re.sub(r"[^a-z0-9]+", "-", f"{group}-{name}".lower()).strip("-")
    if len(middle) > (room := longest - len(front) - len(tag) - 2):
        digest = hashlib.sha256(f"{group}\0{name}".encode(errors="surrogatepass")).hexdigest()[:6]
        middle = f"{middle[: room - 7].rstrip('-')}-{digest}"
    return "-".join(filter(None, [front, middle, tag]))


def port_for(name: str) -> int:
    """Below those that the kernel hands out."""
    return 20000 + int(hashlib.sha256(name.encode()).hexdigest(), 16) % 10000
