"""The script that runs inside the sandbox. It limits itself, and then runs the program and the tests from its input.

It prints a mark before the program and, if the tests pass, again after them. It imports nothing of Tandem's.
"""

import json
import os
import resource
import signal
import sys
import tempfile
import types


def main() -> None:
    job = json.load(sys.stdin.buffer)
    with tempfile.TemporaryFile() as file:
        file.write(job["input"].encode())
        file.seek(0)
        os.dup2(file.fileno(), 0)
    sys.stdin = open(0, encoding="utf-8", closefd=False)  # noqa: SIM115
    if os.getuid() == 0:
        os.setgroups([])
        os.setgid(job["user"])
        os.setuid(job["user"])
    limits = {resource.RLIMIT_AS: job["bytes"], resource.RLIMIT_FSIZE: job["bytes"], resource.RLIMIT_CORE: 0}
    limits |= {resource.RLIMIT_NPROC: job["processes"], resource.RLIMIT_CPU: int(job["seconds"]) + 1}
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))
    signal.alarm(int(job["seconds"]) + 2)  # Killing a runner's client may not end its container.
    mark, output, own_id = job["mark"].encode(), os.dup(1), os.getpid()
    os.write(output, mark)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)

    # A program that is tested is not the main one, so that its `if __name__ == "__main__":` doesn't wait for input.
    module = types.ModuleType("__main__" if job["tests"] is None else "program")
    sys.modules[module.__name__] = module
    exec(compile(job["program"], "program.py", "exec"), vars(module))
    if job["tests"] is not None:
        exec(compile(job["tests"], "tests.py", "exec"), vars(module))
        sys.stdout.flush()
        os.write(output, mark * (os.getpid() == own_id))
        os._exit(0)


if __name__ == "__main__":
    main()
