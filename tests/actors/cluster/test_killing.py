import pytest

from tests.commands import succeeded

FREEZE_AND_KILL = """
import os, time, psutil
from driver.cluster import head
os.environ.update(head.ensure().client_env())
import ray
from actors.cluster.killing import kill_actors
from actors.cluster.remote import Actor
from tandem.system.processes import wait_for_exit

class Idle:
    def pid(self):
        return os.getpid()

ray.init()
actors, processes = [], []
for _ in range(3):
    actors.append(Actor.start({"num_cpus": 0}, Idle))
    processes.append(psutil.Process(ray.get(actors[-1].submit(Idle.pid))))
    processes[-1].suspend()
time.sleep(45)  # The raylet's first attempt to connect to them times out.
kill_actors(actors[0])
ray.kill(actors[1].handle)
left = wait_for_exit(processes, 10)
print([each in left for each in processes])
"""


@pytest.mark.slow
def test_a_frozen_actor_is_killed_though_ray_would_leave_it(user):
    """If the second is gone too, Ray is mended, and `ray.kill` will do."""
    assert succeeded(user.run("python", "-c", FREEZE_AND_KILL)).stdout.splitlines()[-1] == "[False, True, True]"
