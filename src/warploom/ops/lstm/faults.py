"""The word in host memory in which a resident kernel reports that it gave up a wait."""

import ctypes
import threading

from warploom.pipeline import StuckError

_words: dict[int, ctypes.c_int] = {}  # by device. None is ever freed: a captured graph may write it at any later time.
_lock = threading.Lock()


def clear_word(device: int) -> int:
    """The address of the device's word. Raises, once, if an earlier launch has set it."""
    with _lock:
        if device not in _words:
            from warploom.runtime import driver

            _words[device] = driver.pinned_word(device)
        word = _words[device]
    if word.value:
        word.value = 0
        raise StuckError(
            "a block of an earlier LSTM call gave up waiting for the others, so that call's results hold NaN; "
            "this call was not run"
        )
    return ctypes.addressof(word)
