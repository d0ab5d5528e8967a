"""Holds a signal back until the step has ended and a checkpoint is written."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from workbench._command import terminate
from workbench.training.runtime.ranks import Ranks

_STOPS = ("SIGINT", "SIGTERM")
_NOTICES = ("SIGUSR1", "SIGUSR2")  # held only if someone handles them, as submitit does to requeue


class Signals:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._handlers: dict[int, Any] = {}
        self._held: list[int] = []
        self.delivered = False  # a handler has been called, on every rank, and has not returned

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """What is still held at the end is delivered then."""
        main = threading.current_thread() is threading.main_thread()
        for name in (*_STOPS, *_NOTICES) if main else ():
            number = getattr(signal, name)
            handler = signal.getsignal(number)
            if callable(handler) or (handler == signal.SIG_DFL and name in _STOPS):
                self._handlers[number] = signal.signal(number, self._hold)
        try:
            yield
        finally:
            for number, handler in self._handlers.items():
                signal.signal(number, handler)
        self.deliver()

    def arrived(self) -> bool:
        """Whether any rank has had one. If so, all act as if they had."""
        number = self._ranks.largest(max(self._held, default=0))
        if number and number not in self._held:
            self._held.append(number)
        return bool(number)

    def deliver(self) -> None:
        """To the handlers that they were meant for. If those return, the run goes on."""
        while self._held:
            number, self.delivered = self._held.pop(0), True
            if callable(handler := self._handlers.get(number)):
                handler(number, None)
            elif number == signal.SIGINT:
                raise KeyboardInterrupt
            else:
                terminate(number, None)
            self.delivered = False

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if number not in self._held:
            self._held.append(number)
        elif number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
