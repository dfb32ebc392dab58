"""The core in a process of its own. Starting one takes seconds, so each test follows one engine's whole life."""

import contextlib
import os
import signal

import psutil
import pytest
import torch
from engine_helpers import PATIENCE, tiny, until
from engine_tokenizers import byte_level

import warploom as wl
from warploom.engine.processes import CoreProcesses, count_ranks, is_follower
from warploom.engine.remote import ProcessEngine
from warploom.engine.worker import _portable

PROMPTS, CONTEXT = [[1, 2, 3], [4] * 40], 8192
ENDLESS = {"max_new_tokens": CONTEXT - 40, "ignore_eos": True}
OPTIONS = {"max_batch": 2, "dtype": "float32"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny(max_position_embeddings=CONTEXT).save_pretrained(path := tmp_path_factory.mktemp("model"))
    tokenizer = byte_level()
    tokenizer.chat_template = "{{ messages[0].content }}:"
    tokenizer.save_pretrained(path)
    return str(path)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def running(folder, ranks):
    """An engine that has answered as a plain one does, its processes, and three requests that have far to go."""
    with CoreProcesses(folder, ranks, **OPTIONS) as cores, wl.Engine(folder, **OPTIONS) as plain:
        engine = ProcessEngine(cores)
        family = [top := psutil.Process(cores.process.pid), *top.children()]
        sockets = [each for process in family for each in process.net_connections() if each.status == "LISTEN"]
        assert {each.laddr.ip for each in sockets} <= ({"127.0.0.1", "::1"} if ranks > 1 else set())
        for process in family:
            assert os.getpgid(process.pid) != os.getpgrp()
            process.terminate()
            process.send_signal(signal.SIGINT)
        for options in {}, {"temperature": 1.0, "seed": 5, "n": 2}, {"regex": "[a-c]{3}!!!", "stop": "!"}:
            assert engine.generate(PROMPTS, 8, **options) == plain.generate(PROMPTS, 8, **options)
        messages = [{"role": "user", "content": "Hello"}]
        ours, theirs = (each.chat([messages], max_new_tokens=4, logprobs=2)[0] for each in (engine, plain))
        assert ours.text == theirs.text and len(ours.logprobs) == 4
        assert [list(each.top) for each in ours.logprobs] == [list(each.top) for each in theirs.logprobs]
        yield engine, family, [engine.submit(PROMPTS[1], **ENDLESS) for _ in range(3)]
    until(lambda: all(map(gone, family)))


def test_one_rank_reports_its_load_cancels_and_exits_by_itself_when_its_parent_hangs_up(folder):
    with running(folder, 1) as (engine, _, requests):
        load = engine._client.monitor.load
        until(lambda: load().queue_length == 1 and load().cache_use > 0)
        with pytest.raises(ValueError, match=r"prompts\[1\] is empty"):
            engine.generate([[1], []])
        for request in requests:
            request.cancel()
        assert {request.result(PATIENCE).finish_reason for request in requests} == {"cancelled"}
        until(lambda: load() == (0, 0))
        last = engine.submit([1], **ENDLESS)
    assert last.result(PATIENCE).finish_reason == "cancelled"
    assert engine._client.cores.process.returncode == 0 and not engine.failure.done()
    with pytest.raises(RuntimeError, match="the engine is closed"):
        engine.submit([1])


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="each rank needs a GPU")
def test_when_one_of_two_ranks_is_killed_every_request_fails_and_no_process_is_left(folder, capfd):
    with running(folder, 2) as (engine, family, requests):
        next(stream := requests[0].stream())
        assert not engine.failure.done()
        next(each for each in family[1:] if each.environ()["RANK"] == "1").kill()
        for call in *(request.result for request in requests), lambda: list(stream), lambda: engine.submit([1]):
            with pytest.raises(RuntimeError, match="lost rank 1"):
                call()
        assert "lost rank 1" in engine.failure.result(0)
        until(lambda: all(map(gone, family)))
    assert "Traceback" not in capfd.readouterr().err


def test_a_core_that_is_killed_at_start_is_reported(folder):
    with CoreProcesses(folder) as cores, pytest.raises(ChildProcessError, match="was ended by signal 9"):
        cores.process.kill()
        ProcessEngine(cores)


def test_an_error_at_start_comes_whole_and_once(folder, capfd):
    with CoreProcesses(folder, kv_cache_bytes=1) as cores, pytest.raises(ValueError, match="kv_cache_bytes is 1, but"):
        ProcessEngine(cores)
    assert "kv_cache_bytes" not in capfd.readouterr().err


def test_an_error_that_cannot_be_pickled_keeps_its_message_and_nearest_class():
    class Local(FileNotFoundError):
        pass

    copy = _portable(Local("two\nlines"))
    assert (type(copy), str(copy)) == (FileNotFoundError, "two\nlines")
    assert "SystemExit(3)" in str(_portable(SystemExit(3)))


def test_torchrun_decides_the_ranks(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")  # as a cluster may set for every job
    assert (count_ranks(None), count_ranks(2), is_follower()) == (1, 2, False)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    assert (count_ranks(None), count_ranks(4), is_follower()) == (4, 4, True)
    with pytest.raises(ValueError, match="tensor_parallel is 2, but torchrun's world size is 4"):
        count_ranks(2)
