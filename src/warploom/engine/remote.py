"""An engine whose cores have processes of their own, so that no thread of a server can delay a step.

Text stays on this side, which never touches CUDA. See worker.py for the other.
"""

import contextlib
import logging
import subprocess
import threading
from concurrent.futures import Future
from typing import Any, NoReturn

from warploom.engine.api import Engine
from warploom.engine.client import CALL, CLOSE, CLOSED, BaseClient
from warploom.engine.messages import Abort, Finished, Message
from warploom.engine.metrics import Load, Monitor
from warploom.engine.processes import CoreProcesses, ending, send
from warploom.engine.request import RequestState

_START_SECONDS = 7200.0  # which may include a download
_STEP_SECONDS = 600.0  # a large model's on the CPU may take minutes
_DYING_SECONDS = 0.5  # for its return code, which comes only once its GPU's memory is free


def _receive(cores: CoreProcesses, seconds: float) -> Any:
    """Raises what the cores have raised, or else an OSError if they are gone or silent."""
    if not cores.connection.poll(seconds):
        raise TimeoutError(f"the engine's process has not answered for {seconds:g} s")
    try:
        message = cores.connection.recv()
    except (EOFError, OSError):
        try:
            how = ending(cores.process.wait(_DYING_SECONDS))
        except subprocess.TimeoutExpired:
            how = "has ended"
        raise ChildProcessError(f"the engine's process {how}") from None
    if isinstance(message, Exception):
        raise message
    return message


class ProcessClient(BaseClient):
    """One thread writes and another reads, so no caller waits for the core, and the core never waits for a caller."""

    def __init__(self, cores: CoreProcesses, name: str) -> None:
        super().__init__(Monitor(name, lambda: self.load))
        self.cores, self.load, self.failure = cores, Load(), Future[str]()
        self.thread = threading.Thread(target=self._read, name="warploom engine", daemon=True)
        self.thread.start()
        threading.Thread(target=self._write, name="warploom engine's mail", daemon=True).start()

    def add(self, requests: list[RequestState]) -> None:
        with self._while_open():
            self._admit(requests)

    def check_may_wait(self, request: RequestState) -> None:
        """It always may, since nothing pauses."""

    def close(self) -> None:
        self.cores.close()
        self.thread.join()

    def _write(self) -> None:
        try:
            while inbox := self._gather():
                send(self.cores.connection, inbox)
        except OSError:
            pass  # the reader finds out why
        except BaseException:
            self.cores.hang_up()  # or requests would wait for a core that never hears of them
            raise

    def _gather(self) -> list[Message]:
        """All the mail that has come, once there is some. Nothing means that the engine is closed."""
        inbox: list[Message] = []
        while not (inbox and self.mail.empty()):
            order, subject = self.mail.get()
            if order == CLOSE:
                return []
            inbox += subject.messages() if order == CALL else [Abort(subject)]
        return inbox

    def _read(self) -> None:
        try:
            while True:
                outputs, self.load = _receive(self.cores, _STEP_SECONDS)
                self._deliver(outputs)
        except BaseException as error:  # even a tokenizer's panic, or those who wait would wait for ever
            self._end_all(error)

    def _end_all(self, error: BaseException) -> None:
        cause = None if self.cores.closed else error
        for trace in getattr(cause, "__notes__", ()):  # of a step that raised
            logging.getLogger(__name__).error(trace)
        with self.lock:  # so that `failure` is set before any call is refused
            self.closed = f"the engine has failed: {error}" if cause else CLOSED
            if cause:
                self.failure.set_result(self.closed)
        for id in list(self.requests):
            with contextlib.suppress(BaseException):  # the first error may have come from a span's processor
                self._end(Finished(id, "cancelled"), cause)
        self.load = Load()
        self.mail.put((CLOSE, None))
        self.cores.close()


class ProcessEngine(Engine):
    """Waits until the cores are ready, and raises what they raise. A core that dies, or whose step raises, ends it.

    failure: gets the reason for that, before any request fails. Closing the engine leaves it unset.
    """

    def __init__(self, cores: CoreProcesses) -> None:
        name, attributes = _receive(cores, _START_SECONDS)
        vars(self).update(attributes)
        self._inputs.grammars.prepare()
        self._client = client = ProcessClient(cores, name)  # type: ignore[assignment]
        self.failure = client.failure

    def paused(self) -> NoReturn:
        raise NotImplementedError("paused() is for writing the model's weights, but they are in another process")
