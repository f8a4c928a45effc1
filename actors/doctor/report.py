"""Runs checks one after another, and prints a line for each."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from actors.compute.device import Compute
from tandem.system.errors import RunError, TandemError
from tandem.system.messages import printable


class Report:
    def __init__(self) -> None:
        self.num_failed = 0

    def check(self, name: str, function: Callable[..., str], *arguments: object) -> None:
        with self.trying(name):
            self.line("ok", name, function(*arguments))

    @contextmanager
    def trying(self, name: str) -> Iterator[None]:
        """Reports an error in the block as a failed check, and lets the other checks go on."""
        try:
            yield
        except Exception as error:
            self.num_failed += 1
            self.line("FAILED", name, str(error) if isinstance(error, TandemError) else traceback.format_exc())

    def line(self, verdict: str, name: str, seen: str) -> None:
        print(f"{verdict:8}{name:32}{printable(seen)}", flush=True)


def expect(holds: bool, seen: str) -> str:
    if not holds:
        raise RunError(seen)
    return seen


def free_gib(compute: Compute) -> float:
    """Returns the free memory of the whole GPU, so other processes count too. It is 0 on a CPU."""
    if not compute.on_gpu:
        return 0
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(compute.device)[0] / 2**30
