"""The Ray actor of a trainer rank. It prepares the process, and `Rank` does all the work."""

from actors.cluster.gpu_assignment import GpuAssignment
from actors.cluster.node import enter_node, share_cores
from actors.trainer.rank import Rank
from tandem.run.heartbeat import Heartbeat


class RankActor(Rank):
    _standby: Heartbeat | None = None

    def stand_by(self, gpus: GpuAssignment) -> None:
        """Gets ready to replace the rank that is running on these GPUs, without using them."""
        self._enter_node(gpus)
        self.import_trainer()
        self._standby = Heartbeat(self.plan.folder.heartbeat(f"standby-{self.rank}"))

    def enter(self, gpus: GpuAssignment, attempt: int) -> None:
        if self._standby:
            self._standby.close()
        else:
            self._enter_node(gpus)
        self.take_over(attempt, len(gpus.devices))

    def _enter_node(self, gpus: GpuAssignment) -> None:
        self.address, _ = enter_node(self.plan, f"trainer-{self.rank}", gpus)
        share_cores(self.plan, self.plan.layout.num_ranks)
