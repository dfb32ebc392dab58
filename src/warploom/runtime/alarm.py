"""How work on a GPU reports a fault, with no synchronisation: by the next call, or else as the process ends."""

import contextlib
import ctypes
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import SimpleNamespace

import torch

from warploom.torch_private.tracing import without_functorch

WORD = torch.int32  # a kernel sets the alarm by storing 1 in one
_THREADS = 1024  # beyond so many at once, some share a word
_LAST = -1000  # among multiprocessing's finalisers, so that its queues have been flushed


def check_at_exit(check: Callable[[], None]) -> None:
    """`check` raises any fault that has yet to be raised. It need not wait, since whoever read a result already has.

    It is kept for good, and with it the host memory that it reads, which a kernel or a captured graph may yet write.
    Unlike atexit's handlers, a finaliser runs in a forked worker too, and only in the process that made it.
    """
    multiprocessing.util.Finalize(None, _fail_if_raises, (check,), exitpriority=_LAST)


def _fail_if_raises(check: Callable[[], None]) -> None:
    try:
        check()
    except Exception:
        # An exit handler cannot set the status. C's runs once Python has run all its own, and has closed its files.
        libc = ctypes.CDLL(None)
        libc.__cxa_atexit(libc._exit, ctypes.c_void_p(1), None)
        traceback.print_exc()
        if multiprocessing.parent_process():  # a forked worker ends without C's handlers
            with contextlib.suppress(AttributeError, OSError, ValueError):
                sys.stdout.flush()
            os._exit(1)


class Alarm:
    """One kind of fault, with a word of host memory for each GPU and thread, so that a thread hears only of its own.

    A captured graph may write its thread's word, so none is freed.
    """

    def __init__(self, error: type[Exception], cause: str) -> None:
        self.error, self.cause = error, cause
        self._words: dict[int, ctypes.Array[ctypes.c_int]] = {}  # by device
        self._places: dict[int, int] = {}  # by thread
        self._lock = threading.Lock()

    def address(self, device: int) -> int:
        """Of this thread's word, for a launch. Raises, once, if its earlier work has set it."""
        with self._lock:
            if device not in self._words:
                from warploom.runtime import driver

                with torch.cuda.device(device):
                    self._words[device] = driver.pinned_words(device, _THREADS)
                check_at_exit(self.check)
            words, place = self._words[device], self._places.setdefault(threading.get_ident(), len(self._places))
        if words[place := place % _THREADS]:
            words[place] = 0
            raise self.error(f"in an earlier call on this GPU, {self.cause}; this call was not run")
        return ctypes.addressof(words) + place * WORD.itemsize

    def check(self) -> None:
        """Raises, once, if any thread's work has set its word."""
        for words in list(self._words.values()):
            if any(words):
                ctypes.memset(words, 0, ctypes.sizeof(words))
                raise self.error(f"in an earlier call, {self.cause}")

    def sound_if(self, faulty: torch.Tensor) -> None:
        """For a reference, if any element is true: on an NVIDIA GPU set the word, and elsewhere raise at once."""
        with without_functorch():  # which would refuse the store, and under vmap hide the rest of the batch
            self._sound_if(torch.func.debug_unwrap(faulty).any())

    def _sound_if(self, found: torch.Tensor) -> None:
        if not (found.is_cuda and torch.version.cuda):
            if found:
                raise self.error(self.cause)
            return
        # PyTorch has no conditional store that neither waits nor reads first, so a zero goes to the unused upper half.
        memory = {"shape": (2,), "typestr": "<i2", "data": (self.address(found.get_device()), False), "version": 2}
        halves = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=memory), device=found.device)
        halves.scatter_(0, (~found).long()[None], found.short()[None])
