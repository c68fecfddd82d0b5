"""The metrics log, as a TensorBoard event file."""

from collections.abc import Iterable
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter
from tensorboardX.summary import scalar

Row = dict[str, float]
"""`step`, `wall_time` and any number of scalars."""


class EventLog:
    """Writes on the calling thread, so that a full disk raises in the trainer and not in a background thread."""

    def __init__(self, path: Path, history: Iterable[Row]) -> None:
        """Overwrite `path` with `history`, which discards the steps that a killed run logged after its checkpoint."""
        path.parent.mkdir(parents=True, exist_ok=True)
        self._writer = RecordWriter(str(path.absolute()))
        self._writer.write(Event(file_version="brain.Event:2").SerializeToString())
        self.append_rows(*history)

    def append_rows(self, *rows: Row) -> None:
        for row in rows:
            for name in row.keys() - {"step", "wall_time"}:
                event = Event(wall_time=row["wall_time"], step=int(row["step"]), summary=scalar(name, row[name]))
                self._writer.write(event.SerializeToString())
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
