"""The word in host memory in which a resident kernel reports that it gave up a wait."""

import ctypes
import threading

from warploom.pipeline import StuckError

_words: dict[int, ctypes.c_int] = {}  # by device. None is ever freed: a captured graph may write it at any later time.
_lock = threading.Lock()


def _pinned_word(device: int) -> ctypes.c_int:
    """In relaxed mode, so that a first call may be made during a capture."""
    from cuda.bindings import driver as cu

    from warploom.runtime.driver import adopt_thread, checked

    adopt_thread(device)
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    mode = checked("change the capture mode", cu.cuThreadExchangeStreamCaptureMode(relaxed))
    allocated = cu.cuMemHostAlloc(ctypes.sizeof(ctypes.c_int), cu.CU_MEMHOSTALLOC_PORTABLE)
    checked("restore the capture mode", cu.cuThreadExchangeStreamCaptureMode(mode))
    word = ctypes.c_int.from_address(checked("pin a word of memory", allocated))
    word.value = 0
    return word


def clear_word(device: int) -> int:
    """The address of the device's word. Raises, once, if an earlier launch has set it."""
    with _lock:
        if device not in _words:
            _words[device] = _pinned_word(device)
        word = _words[device]
    if word.value:
        word.value = 0
        raise StuckError(
            "a block of an earlier LSTM call gave up waiting for the others, so that call's results hold NaN; "
            "this call was not run"
        )
    return ctypes.addressof(word)
