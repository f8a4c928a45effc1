"""The Ray actor of a trainer rank. It prepares the process, and `Rank` does all the work."""

from actors.cluster.gpu_assignment import GpuAssignment
from actors.cluster.node import enter_node, share_cores
from actors.trainer.rank import Rank


class RankActor(Rank):
    def enter(self, gpus: GpuAssignment) -> None:
        self.address, _ = enter_node(self.plan, f"trainer-{self.rank}", gpus)
        share_cores(self.plan, self.plan.layout.num_ranks)
        self.take_over(len(gpus.devices))
