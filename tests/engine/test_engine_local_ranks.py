"""Engines that share one process: local ranks, which one thread drives, and compute groups."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from engine_helpers import DEVICES, PATIENCE, cast, engine_for, ids, loaded, only_replays, tiny, watch_requests
from engine_logits import NEW, PROMPTS, SEEDS, assert_within_contract, model_of
from engine_tokenizers import byte_fallback, byte_level
from traps import sms_of

import warploom as wl
from warploom.comm.local import LocalBootstrap
from warploom.engine import startup
from warploom.engine.links import ProcessLink
from warploom.engine.queues import Queue
from warploom.engine.runner import Runner, Sizes
from warploom.engine.startup import kernels_for
from warploom.models.decoder import ShardedDecoder
from warploom.runtime.plan import dry_run
from warploom.runtime.target import H100

SECONDS = 10


def local_ranks(device, count, sms=None):
    """On the CPU, threads with Gloo groups stand in for them."""
    if device == "cuda":
        return wl.local_ranks(count, sms=sms, timeout=SECONDS, workspace_bytes=8 << 20)
    store, bootstrap = dist.HashStore(), LocalBootstrap()

    def make(rank):
        group = ProcessLink(dist.ProcessGroup(store, rank, count), SECONDS).as_group()
        comm = wl.Communicator(group, timeout=SECONDS, device="cpu")
        comm._bootstrap = bootstrap
        return comm

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(make, range(count)))


@contextlib.contextmanager
def engines_for(model, ranks, **options):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(engine_for(model, group=comm, **options)) for comm in ranks]


def results_of(requests):
    first, *others = [request.result(PATIENCE) for request in requests]
    assert all(result == first for result in others)
    return first


@pytest.mark.parametrize(
    "device, name, count, sms",
    [
        ("cpu", "qwen2", 2, None),
        *(
            pytest.param("cuda", *case, marks=pytest.mark.gpu)
            for case in [("llama", 2, None), ("qwen2", 3, 16), ("qwen3", 4, 32)]
        ),
    ],
)
def test_one_thread_makes_the_engines_in_turn_and_submits_to_each(name, count, sms, device, monkeypatch):
    def run(model):
        with engines_for(model, local_ranks(device, count, sms)) as engines, only_replays(*engines):
            calls = list(zip(PROMPTS, SEEDS, strict=True))
            requests = [[engine.submit(prompt, NEW, seed=seed) for prompt, seed in calls] for engine in engines]
            tokens = ids(map(results_of, zip(*requests, strict=True)))
        return tokens, None

    before = wl.stats().collectives
    assert_within_contract(model_of(name), device, torch.bfloat16, monkeypatch, run=run)
    assert (wl.stats().collectives > before) == (device == "cuda")


def test_local_ranks_agree_or_fail(device, monkeypatch):
    model, ranks = model_of("llama").to(device, torch.bfloat16), local_ranks(device, 2)
    rooms = iter([2 << 20, 1 << 10, 1 << 10])  # the first engine has taken some of it
    with monkeypatch.context() as patch:
        patch.setattr(startup, "free_bytes", lambda _: next(rooms))
        first = engine_for(model, group=ranks[0])
        with pytest.raises(ValueError, match="ranks 0 and 1 differ in max_batch"):
            engine_for(model, group=ranks[1], max_batch=2)
        engines = [first, engine_for(model, group=ranks[1])]
    assert len(results_of([engine.submit(PROMPTS[2], 6, temperature=2.0) for engine in engines]).token_ids) == 6
    for request in [engine.submit([rank], 2) for rank, engine in enumerate(engines)]:
        with pytest.raises(RuntimeError, match="differ in the prompts"):
            request.result(PATIENCE)
    requests = [engine.submit(PROMPTS[1], 250) for engine in engines]
    for engine in engines:
        engine.close()
    assert results_of(requests).finish_reason == "cancelled"

    with engines_for(model, ranks) as engines:
        with pytest.raises(ValueError, match="is empty"):
            engines[0].submit([])
        engines[0].close()
        with pytest.raises(RuntimeError, match="lost rank 0"):
            engines[1].generate(PROMPTS[1:2], 1)
    with pytest.raises(ValueError, match="a failed engine has left out of step"):
        engine_for(model, group=ranks[1])


def test_one_thread_pauses_local_ranks_and_writes_their_weights(device):
    model = tiny().to(device, torch.bfloat16)
    weight = model.model.layers[0].self_attn.v_proj.weight.data
    weight.neg_().neg_()  # loads the kernel
    with engines_for(model, local_ranks(device, 2)) as engines:
        states, old = watch_requests(engines[0]), results_of([engine.submit(PROMPTS[0], 8) for engine in engines])
        running = [engine.submit(PROMPTS[1], 250) for engine in engines]
        next(stream := running[0].stream())
        with engines[0].paused(), engines[1].paused():
            weight.neg_()
            requests = [engine.submit(PROMPTS[0], 8) for engine in engines]
        assert results_of(requests) != old and not states[2].finished.reused_tokens
        stream.close()
        results_of(running)


def test_ranks_may_pause_out_of_turn_and_for_longer_than_the_timeout_and_close_inside():
    with engines_for(tiny(), local_ranks("cpu", 2)) as (first, second):
        with first.paused():
            pass
        requests = [engine.submit(PROMPTS[1], 3) for engine in (first, second)]
        with second.paused():
            first._client.lockstep.tp.link.seconds = 1.0
            with pytest.raises(TimeoutError):
                requests[0].result(1.5)
            first._client.lockstep.tp.link.seconds = SECONDS
        assert results_of(requests).finish_reason == "length"
        with first.paused(), second.paused():
            requests = [engine.submit(PROMPTS[1], 3) for engine in (first, second)]
            first.close(), second.close()
        assert results_of(requests).finish_reason == "cancelled"


def test_a_rank_that_skips_a_pause_fails_them_all():
    with engines_for(tiny(), local_ranks("cpu", 2)) as engines:
        with engines[0].paused():
            pass
        engines[1]._client.lockstep.tp.link.seconds = 0.5
        for request in reversed([engine.submit(PROMPTS[1], 9) for engine in engines]):
            with pytest.raises(RuntimeError, match=r"but rank 1 has not|lost rank 1"):
                request.result(PATIENCE)


def test_ranks_drop_the_same_tokens_past_a_stop_string_or_else_fail():
    def stopped(*tokenizers):
        with contextlib.ExitStack() as stack:
            ranks = zip(local_ranks("cpu", 2), tokenizers, strict=True)
            engines = [stack.enter_context(engine_for(model, group=comm, tokenizer=own)) for comm, own in ranks]
            return results_of([engine.submit([5], 9, stop=" the the") for engine in engines])

    model, the = tiny(), byte_fallback().convert_tokens_to_ids("▁the")
    model.lm_head.bias = torch.nn.Parameter(torch.eye(len(model.lm_head.weight))[the] * 100)
    result = stopped(byte_fallback(), byte_fallback())
    assert (result.token_ids, result.text, result.finish_reason) == ([the] * 2, "", "stop")
    with pytest.raises(RuntimeError, match="are their tokenizers the same"):
        stopped(byte_fallback(), byte_level())


def test_no_token_is_handed_out_from_a_step_whose_collective_failed():
    """A kernel only records its fault, and the step runs on to sample nonsense."""
    ranks = local_ranks("cpu", 2)
    with engines_for(tiny(), ranks) as engines:
        runner, states = engines[0]._client.core.runner, watch_requests(engines[0])
        collect = runner.collect
        runner.collect = lambda slot: (setattr(ranks[0]._group, "_fault", "rank 1 is stuck"), collect(slot))[1]
        requests = [engine.submit(PROMPTS[1], 9) for engine in engines]
        for request, message in zip(requests, ["rank 1 is stuck", "lost rank 0"], strict=True):
            with pytest.raises(RuntimeError, match=message):
                request.result(PATIENCE)
    assert not states[0].tokens


@pytest.mark.parametrize("device", DEVICES)
def test_shards_score_and_adjust_as_one_engine_does(device):
    model = cast(tiny(vocab_size=515), device, torch.bfloat16 if device == "cuda" else torch.float32)
    options = {"logprobs": 2, "prompt_logprobs": 1, "logit_bias": {514: 90, 3: 60}, "frequency_penalty": 50}
    with engines_for(model, local_ranks(device, 2)) as engines, only_replays(*engines):
        requests = [[engine.submit(prompt, 3, **options) for prompt in PROMPTS[:3]] for engine in engines]
        results = list(map(results_of, zip(*requests, strict=True)))
    assert ids(results) == [[514, 3, 514]] * 3
    whole = torch.tensor([PROMPTS[0] + results[0].token_ids], device=device)
    stock, exact = (
        each(whole).logits[0, :-1].float().log_softmax(-1).gather(1, whole[:, 1:].T)[:, 0].cpu()
        for each in (model, cast(model, device, torch.float32))
    )
    found = torch.tensor([each.logprob for each in results[0].prompt_logprobs[1:] + results[0].logprobs])
    assert (found - exact).abs().max() <= (2 * (stock - exact).abs().max() if device == "cuda" else 1e-4)


def test_a_shards_kernels_are_all_found_ahead():
    part, sizes = loaded(model_of("qwen2").bfloat16(), 1, 3), Sizes(8, 128, 2, 32)
    with dry_run(H100, every_size=False) as launched:
        for program in Runner(ShardedDecoder(part, 128), sizes, Queue()).programs().values():
            program()
    assert launched and kernels_for(part, sizes, H100) == launched


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::warploom.FallbackWarning")
def test_local_ranks_refuse_a_model_that_they_would_stall_on(monkeypatch):
    monkeypatch.delenv("WARPLOOM_STRICT", raising=False)
    ranks = local_ranks("cuda", 2)
    with pytest.raises(ValueError, match="the model is on cpu, but group is a communicator on cuda"):
        engine_for(tiny(), group=ranks[0])
    with pytest.raises(ValueError, match="wholly on warploom's kernels"):
        engine_for(tiny().cuda(), group=ranks[0])


@pytest.mark.gpu
def test_an_engine_made_in_a_compute_group_stays_there(monkeypatch):
    group = wl.compute_groups([64, 8])[1]

    def run(model):
        with torch.cuda.stream(group.stream):
            engine = engine_for(model)
        with engine:
            stream = engine._client.core.runner.queue.stream
            assert stream != group.stream and sms_of(stream.cuda_stream) == 8
            return ids(engine.generate(PROMPTS, NEW, seed=SEEDS)), None

    assert_within_contract(model_of("llama"), "cuda", torch.bfloat16, monkeypatch, run=run)
