"""Hooks into the training loop."""

from typing import TYPE_CHECKING

from deftly.training.metrics import EventLog, Row

if TYPE_CHECKING:
    from torch import Tensor

    from deftly.training.trainer import Trainer


class Callback:
    """Override any of the methods. Under a launcher, each is called in every process."""

    def on_train_start(self, trainer: "Trainer") -> None:
        """Called once, after a checkpoint has been restored."""

    def on_step_start(self, trainer: "Trainer") -> None:
        """Called before step `trainer.step`. Setting `trainer.should_stop` ends training without that step."""

    def on_step_end(self, trainer: "Trainer", loss: "Tensor") -> None:
        """Called after each optimizer step, with `trainer.step` incremented. Reading `loss` waits for the device."""

    def on_log(self, trainer: "Trainer", metrics: Row) -> None:
        """Called about 200 times in a run, with `step`, `loss`, `learning_rate` and the algorithm's own metrics."""

    def on_train_end(self, trainer: "Trainer") -> None:
        """Called when the loop ends, also by an exception."""


class TensorBoardCallback(Callback):
    """Writes the metrics to the run's TensorBoard event file."""

    def on_train_start(self, trainer: "Trainer") -> None:
        self._log = EventLog(trainer.run.events, trainer.progress.history)

    def on_log(self, trainer: "Trainer", metrics: Row) -> None:
        self._log.append_rows(metrics)

    def on_train_end(self, trainer: "Trainer") -> None:
        self._log.close()
