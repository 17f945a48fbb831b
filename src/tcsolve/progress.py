"""The progress bar."""

import warnings
from contextlib import closing
from typing import Any


class Observer:
    """Receives the progress of a solve. This base class ignores it, so callers need not test for a bar."""

    def begin(self, label: str, total: int | None) -> None:
        """Start a phase of `total` steps, or of an unknown number if `total` is None."""

    def advance(self, steps: int = 1, note: str = "") -> None:
        """Record that `steps` more steps have finished."""

    def close(self) -> None:
        """End the display."""


UNOBSERVED = Observer()


class _Bar(Observer):
    def __init__(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "IProgress not found")  # tqdm then draws a text bar
            from tqdm.auto import tqdm  # imported late, because the import is slow and probes for Jupyter

        self._tqdm = tqdm
        self._bar: Any = None

    def begin(self, label: str, total: int | None) -> None:
        self.close()
        self._bar = self._tqdm(desc=label, total=total, leave=False)

    def advance(self, steps: int = 1, note: str = "") -> None:
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(steps)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def observing(wanted: bool) -> closing[Observer]:
    return closing(_Bar() if wanted else UNOBSERVED)
