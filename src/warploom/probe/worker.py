"""A process to measure in. A CUDA fault spoils a process for good, and a kernel that hangs ends only with it."""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from warploom.bench import Refusal, one_line

_STDOUT, _STDERR = 1, 2


def _serve(jobs: Connection) -> None:
    os.setsid()  # so that whatever it starts ends with it, and Ctrl-C reaches only the command
    os.dup2(_STDERR, _STDOUT)  # stdout is the report's
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            job = jobs.recv()
            try:
                jobs.send((job(), None))
            except Exception as error:
                jobs.send((None, one_line(error)))


class Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._jobs, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()

    def run(self, job: Callable[[], Any], seconds: float) -> Any:
        """After a Refusal, the worker is fit only to be closed."""
        try:
            self._jobs.send(job)
            if not self._jobs.poll(seconds):
                raise Refusal(f"it did not finish in {seconds:g} s")
            result, fault = self._jobs.recv()
        except (EOFError, OSError):
            raise Refusal("the process that measured it died") from None
        if fault:
            raise Refusal(fault)
        return result

    def close(self) -> None:
        assert self._process.pid
        with contextlib.suppress(ProcessLookupError):  # it has not made its group yet
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self._jobs.close()
