"""Copies `metrics.jsonl` into an event file. Each job writes the whole run, in place of the last one's file."""

import shlex

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from actors.monitor.mirror import Mirror, scalars_of, tell_job
from tandem.run import metrics
from tandem.run.metrics import Line


class TensorBoardMirror(Mirror):
    def copy(self) -> None:
        writer, written = self._open(), set[tuple[int, bool]]()
        tell_job(f"To watch the run: tensorboard --logdir {shlex.quote(str(self._folder.tensorboard))}")
        for lines in self._follow():
            places = [(line["step"], metrics.is_step(line)) for line in lines]
            if len(set(places) - written) < len(places):  # A step has other values now, and a file can't be edited.
                writer.close()
                writer, lines = self._open(), metrics.latest(metrics.read(self._folder.metrics))
                written = {(line["step"], metrics.is_step(line)) for line in lines}
            written.update(places)
            for line in lines:
                writer.add_event(_event(line))
            writer.flush()
        writer.close()

    def _open(self) -> EventFileWriter:
        for older in self._folder.tensorboard.glob("events.out.tfevents.*"):
            older.unlink(missing_ok=True)
        return EventFileWriter(str(self._folder.tensorboard))


def _event(line: Line) -> Event:
    values = [Summary.Value(tag=key, simple_value=value) for key, value in scalars_of(line).items()]
    return Event(step=line["step"], wall_time=line["time"], summary=Summary(value=values))


if __name__ == "__main__":
    TensorBoardMirror().copy()
