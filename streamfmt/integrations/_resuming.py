"""Keeps a Trainer's epochs and steps in line with its loader, also at a resume."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from streamfmt.errors import StateError, StreamfmtWarning
from streamfmt.integrations.accelerate import _PreparedLoader
from streamfmt.loader.loader import StreamingDataLoader

STATE_FILE = "streamfmt_loader.json"


class EvenEpochs(_PreparedLoader):
    """A loader whose epochs differ in length, as one stream that a Trainer cuts into epochs of equal length.

    A Trainer reads the length once. It would skip the end of a longer epoch, and fall short in a shorter one.
    """

    def __init__(self, accelerator: Accelerator, loader: StreamingDataLoader) -> None:
        super().__init__(accelerator, loader)
        self._length, self._has_position = len(loader), False
        self._stream = self._epochs()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        self._has_position = True
        return (batch for _, batch in zip(range(self._length), self._stream))

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch to start from, unless the stream has begun or a state says where it goes on."""
        if not self._has_position:
            self._loader.set_epoch(epoch)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """Make the stream go on from a state."""
        super().load_state_dict(*args, **kwargs)
        self._has_position = True

    def _epochs(self) -> Iterator[Any]:
        while self._length:
            yield from super().__iter__()


def resume(
    loader: _PreparedLoader, checkpoint: str, by_step: tuple[int, int], step: int, accumulation: int
) -> tuple[int, int]:
    """Load a checkpoint's state, and return the epoch and the batch at which the Trainer goes on.

    `by_step` is where the Trainer's global `step` alone would put it.
    """
    _load_state(loader, Path(checkpoint, STATE_FILE))
    if isinstance(loader, EvenEpochs):
        return by_step
    epoch, done = loader.state_dict()["epoch"], len(loader) - loader.remaining
    done -= done % accumulation
    by_state = (epoch, done) if loader.remaining else (epoch + 1, 0)
    if by_state != by_step:
        warnings.warn(
            f"The data goes on where it stopped, at batch {by_state[1]} of epoch {by_state[0]}, but "
            f"step {step} now means batch {by_step[1]} of epoch {by_step[0]}. The "
            "learning rate and the end of training follow the step. To keep them in line, resume with "
            "the same ranks x batch size x gradient_accumulation_steps.",
            StreamfmtWarning,
            stacklevel=3,
        )
    return by_state


def _load_state(loader: _PreparedLoader, file: Path) -> None:
    advice = "To resume the model alone, from the start of its epoch, set ignore_data_skip=True."
    try:
        loader.load_state_dict(json.loads(file.read_bytes()))
    except FileNotFoundError:
        raise StateError(
            f"{file} is missing, so the checkpoint does not say which samples were seen: another kind of "
            f"Trainer or dataset saved it. {advice}"
        ) from None
    except ValueError as error:
        raise StateError(f"{file} cannot be resumed. {error} {advice}") from error
