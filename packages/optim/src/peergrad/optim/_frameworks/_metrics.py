"""Works out the loss and throughput for a framework, which would count them by its own steps."""

import math


class TrainingMetrics:
    """This adds up one peer's losses and samples, over the calls of `step()`."""

    def __init__(self) -> None:
        self.first_step = 0
        """The schedule was at this step when this peer began to train."""
        self._samples = 0
        self._loss = 0.0
        """It is the sum over the batches since the last `step()`."""
        self._unlogged, self._total = _MeanLoss(), _MeanLoss()

    def add_batch(self, samples: int, loss: float) -> None:
        self._samples += samples
        self._loss += loss

    def end_step(self, *, only_finite: bool) -> float:
        """Returns the loss behind this call of `step()`, and counts it in the means."""
        loss, self._loss = self._loss, 0.0
        if math.isfinite(loss) or not only_finite:
            self._unlogged.add(loss)
            self._total.add(loss)
        return loss

    def take_loss(self) -> float:
        """Returns the mean loss since it was last taken."""
        losses, self._unlogged = self._unlogged, _MeanLoss()
        return losses.value

    def totals(self, last_step: int, seconds: float, world_size: int) -> dict[str, float]:
        return {
            "train_loss": self._total.value,
            "train_samples_per_second": round(self._samples * world_size / (seconds or 1), 3),
            "train_steps_per_second": round((last_step - self.first_step) / (seconds or 1), 3),
        }


class _MeanLoss:
    """This is a mean of losses, which is NaN until there is one."""

    def __init__(self) -> None:
        self._sum, self._count = 0.0, 0

    def add(self, value: float) -> None:
        self._sum += value
        self._count += 1

    @property
    def value(self) -> float:
        return self._sum / self._count if self._count else math.nan
