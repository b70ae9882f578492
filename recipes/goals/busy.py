"""Say so when other programs take the cores that a run needs."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from recipes import machine, progress

SECONDS = 1.0  # for each sample
SAMPLES = 3  # in a row, so that a short burst goes unmentioned
_ENOUGH = 0.75  # of a core for each thread
_BACKGROUND = 0.4  # cores: an idle machine's own work stays below this


@contextmanager
def watch_cores(threads: int) -> Iterator[None]:
    """Give one notice if, during the block, other programs leave too few cores for this many threads."""
    done = threading.Event()
    watcher = threading.Thread(target=_watch, args=(threads, done), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _watch(threads: int, done: threading.Event) -> None:
    cores, busy = machine.allowed_cpus(), 0
    spare = max(len(cores) - _ENOUGH * threads, len(cores) * (1 - _ENOUGH), _BACKGROUND)
    with suppress(OSError, psutil.Error):  # a sandbox may hide the load
        for taken in _taken_by_others(cores, done):
            busy = busy + 1 if taken > spare else 0
            if busy == SAMPLES:
                progress.notice(
                    f"Other programs are using {taken:.1f} of {len(cores)} logical cores, so this run is slow and its "
                    "timings are unsteady. Stop them, or raise minutes."
                )
                return


def _taken_by_others(cores: set[int], done: threading.Event) -> Iterator[float]:
    """For each sample, how many of these cores were busy with anything but this process."""
    psutil.cpu_percent(percpu=True)  # each call gives the load since the one before
    while progress.enabled():
        clock, own = time.monotonic(), time.process_time()
        if done.wait(SECONDS):
            return
        load = sum(percent for core, percent in enumerate(psutil.cpu_percent(percpu=True)) if core in cores) / 100
        yield load - (time.process_time() - own) / (time.monotonic() - clock)
