"""Hashes the source of a process, so that a new job can tell that its code has changed."""

import hashlib

from tandem.system import paths

CODE = {
    "trainer": (
        "actors/trainer",
        "actors/weights",
        "actors/compute",
        "tandem/algorithms",
        "tandem/batch",
        "tandem/models",
    ),
    "server": ("actors/engine",),
    "session": (
        "actors/rollout",
        "actors/servers",
        "tandem/chat",
        "tandem/agents",
        "tandem/data",
        "tandem/rewards",
        "tandem/slime",
    ),
}


def code_digest(part: str) -> str:
    digest = hashlib.sha256()
    for file in sorted(file for folder in CODE[part] for file in (paths.CODE_ROOT / folder).rglob("[!.]*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]
