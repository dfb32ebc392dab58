"""Alarms, with ordinary host memory in place of pinned, and Python in place of the kernel that sets one."""

import contextlib
import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch

from warploom import pipeline as pl
from warploom.pipeline import kernel as kernels
from warploom.runtime import driver, launch
from warploom.runtime.alarm import Alarm
from warploom.torch_private import cuda


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(driver, "pinned_words", lambda _, count: (ctypes.c_int * count)())
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)


def sound(address):
    ctypes.c_int.from_address(address).value = 1


def test_only_the_thread_at_fault_is_told_and_only_once(no_gpu):
    alarm = Alarm(IndexError, "a slot was bad")
    sound(word := alarm.address(0))
    with ThreadPoolExecutor(1) as other:
        assert other.submit(alarm.address, 0).result() != word != alarm.address(1)
    with pytest.raises(IndexError, match="a slot was bad; this call was not run"):
        alarm.address(0)
    assert alarm.address(0) == word
    alarm.check()


def test_a_cooperative_kernel_is_given_its_alarm_and_its_scratch(no_gpu, monkeypatch):
    def allocate(shape, _, dtype):
        made.append(torch.empty(shape, dtype=dtype))
        return made[-1]

    made, launched = [], []
    monkeypatch.setattr(kernels, "hopper_gpu", lambda device, _: device)
    monkeypatch.setattr(pl.Kernel, "resident_blocks", lambda *_: 8)
    monkeypatch.setattr(launch, "allocate", allocate)
    monkeypatch.setattr(launch, "detours", [lambda launch, _, addresses, *__: launched.append(addresses)])
    for name in "current_device", "current_raw_stream":
        monkeypatch.setattr(cuda, name, Mock(return_value=None))
    kernel, x = pl.Kernel("late", "", {"x": torch.float32, "n": int}, threads=32, cooperative=True), torch.empty(4)
    grid = kernel._record({}).fields["grid"].fields
    for report in kernel.check, lambda: kernel(8, x=x, n=3):
        kernel(8, x=x, n=3)
        assert launched[-1][grid["by_block"].slot] == made[-1].data_ptr() != 0
        sound(launched[-1][grid["timeouts"].slot])
        with pytest.raises(pl.StuckError, match="grid barrier of late timed out"):
            report()
    assert len(launched) == 2


ENDING = """
import atexit, sys
atexit.register(print, "handled", end="")
import contextlib, ctypes, multiprocessing, torch
from warploom.runtime import driver
from warploom.runtime.alarm import Alarm

driver.pinned_words, torch.cuda.device = lambda _, count: (ctypes.c_int * count)(), contextlib.nullcontext

def fail(cause):
    ctypes.c_int.from_address(Alarm(IndexError, cause).address(0)).value = 1

fail("the parent's")
for work in fail, len:
    worker = multiprocessing.get_context("fork").Process(target=work, args=("the worker's",))
    worker.start(), worker.join()
    print(worker.exitcode, end=" ", flush=True)
sys.unclosed = open(sys.argv[1], "w")
sys.unclosed.write("kept")
"""


def test_a_process_that_ends_with_an_alarm_set_fails_and_loses_nothing(tmp_path):
    done = subprocess.run([sys.executable, "-c", ENDING, tmp_path / "log"], capture_output=True, text=True, timeout=240)
    assert (done.returncode, done.stdout, (tmp_path / "log").read_text()) == (1, "1 0 handled", "kept")
    assert [done.stderr.count(f"IndexError: in an earlier call, the {whose}'s") for whose in ("parent", "worker")] == [
        1,
        1,
    ]
