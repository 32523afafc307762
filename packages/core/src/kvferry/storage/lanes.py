"""Threads that do blocking I/O, and the pause for one that keeps failing."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

logger = logging.getLogger(__name__)

_FAILURES_BEFORE_A_PAUSE = 3
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0


@dataclass(eq=False)
class Job:
    work: Callable[[], Any]
    """Runs on a lane's thread."""
    finish: Callable[["Job"], None]
    """Runs on the owner's thread afterwards, even if the job was called off."""
    called_off: bool = False
    result: Any = None
    error: Exception | None = None
    seconds: float = 0.0
    ended: "SimpleQueue[Job] | None" = None
    claim: threading.Lock = field(default_factory=threading.Lock)
    """Whoever takes it ends the job."""

    def call_off(self) -> None:
        """Work that has begun cannot be stopped. Any other ends now, even in a stuck lane."""
        self.called_off = True
        if self.ended is not None and self.claim.acquire(blocking=False):
            self.ended.put(self)


class Lane:
    """Unlike an executor's, these threads do not hold up the exit when I/O never returns."""

    def __init__(self, name: str, count: int, ended: "SimpleQueue[Job]") -> None:
        self._queue: SimpleQueue[Job | None] = SimpleQueue()
        self._ended = ended
        self._threads = [
            threading.Thread(target=self._work, name=f"kvferry-{name}", daemon=True)
            for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, job: Job) -> None:
        job.ended = self._ended
        self._queue.put(job)

    def close(self, until: float) -> None:
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join(max(0.0, until - time.monotonic()))

    def _work(self) -> None:
        while job := self._queue.get():
            if job.claim.acquire(blocking=False):
                start = time.perf_counter()
                try:
                    job.result = job.work()
                except Exception as error:
                    job.error = error.with_traceback(None)
                job.seconds = time.perf_counter() - start
                self._ended.put(job)
            del job


class Breaker:
    """After a pause, a trial that no request waits for must succeed before the tier is used."""

    def __init__(self, what: str, clock: Callable[[], float]) -> None:
        self._what, self._clock = what, clock
        self.is_paused = self._on_trial = False
        self._failures, self._pause, self._trial_at = 0, _FIRST_PAUSE, 0.0

    def succeeded(self) -> None:
        self._failures = 0
        if not self.is_paused:
            self._pause = _FIRST_PAUSE

    def failed(self, cause: object) -> None:
        self._failures += 1
        if self._failures >= _FAILURES_BEFORE_A_PAUSE:
            self.pause(cause)

    def pause(self, cause: object) -> None:
        if not self.is_paused:
            logger.warning(
                "kvferry has paused %s, and will try again. Requests are served meanwhile. %s",
                self._what,
                cause,
            )
            self.is_paused = True
            self._wait_longer()

    def start_trial(self) -> bool:
        due = self.is_paused and not self._on_trial and self._clock() >= self._trial_at
        self._on_trial |= due
        return due

    def end_trial(self, job: Job) -> None:
        self._on_trial = False
        if job.error:
            self._wait_longer()
        else:
            self.is_paused = False
            logger.info("kvferry has resumed %s.", self._what)

    def _wait_longer(self) -> None:
        self._trial_at = self._clock() + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
