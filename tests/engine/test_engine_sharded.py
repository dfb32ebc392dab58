"""An engine over several processes. Each function with a leading underscore runs on every rank."""

import os
import re
import time
import warnings
from itertools import chain, count

import pytest
import torch
import torch.distributed as dist
from engine_helpers import (
    OVERFLOW,
    PATIENCE,
    Gate,
    engine_for,
    ids,
    overflowing,
    pages_held,
    real_tokenizer,
    stock_tokens,
    tiny,
    watch_requests,
)
from engine_logits import (
    NEW,
    PROMPTS,
    assert_within_contract,
    generate_with_logits,
    model_of,
    stock_logits,
)
from engine_tokenizers import byte_level
from ranks import Ranks, nccl_on_one_gpu, run_ranks

import warploom as wl
from warploom.engine import matching, startup

ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": ""}
UNEVEN = {"num_attention_heads": 8, "num_key_value_heads": 4, "intermediate_size": 203, "vocab_size": 515}


@pytest.fixture(scope="module", params=[2, 3])
def ranks(request):
    with Ranks(request.param, env=ON_THE_CPU) as ranks:
        yield ranks


def alike(results):
    assert all(result == results[0] for result in results)
    return results[0]


def sharded(model=None, **options):
    return engine_for(model or tiny(), **{"group": dist.group.WORLD} | options)


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


def _logits_equal_transformers(name):
    model = tiny("qwen3", **UNEVEN) if name == "uneven" else model_of(name)
    with pytest.MonkeyPatch.context() as patch:
        tokens, logits, _ = generate_with_logits(model, patch, group=dist.group.WORLD, max_batch=5)
    torch.testing.assert_close(logits, stock_logits(model, tokens), atol=1e-4, rtol=0)
    return logits.numpy().tobytes()


def test_logits_equal_transformers_with_the_same_bits_on_every_rank(ranks):
    """Three ranks get unequal shares, and in the first of their models two of them have the same key head."""
    for name in {2: ("llama", "mistral"), 3: ("biases", "uneven")}[ranks.world]:
        alike(ranks.run(_logits_equal_transformers, name))


def _chance_and_timing():
    """One rank is late with every call, and another alone cancels."""
    model, late = tiny(max_position_embeddings=4096), 0.03 * is_last()
    with sharded(model, pages=256, tokenizer=real_tokenizer()) as engine:
        endless, requests = engine.submit(PROMPTS[1], 4000, temperature=1.0), []
        for prompt in PROMPTS:
            time.sleep(late)
            requests.append(engine.submit(prompt, 8, temperature=2.0, stop="e"))
        dist.barrier()  # the group is the user's, even while requests run
        results = [request.result(PATIENCE) for request in requests]
        if dist.get_rank() == 0:
            endless.cancel()
        results += [endless.result(PATIENCE), *engine.generate(PROMPTS[1:2] * 2, 8, temperature=2.0)]
        assert not pages_held(engine)
        time.sleep(late)
        last = engine.submit(PROMPTS[0], 3000)
    return [*results, last.result(PATIENCE)]


def test_random_seeds_late_calls_cancelling_and_closing_are_agreed(ranks):
    *_, endless, first, second, last = alike(ranks.run(_chance_and_timing))
    assert endless.finish_reason == last.finish_reason == "cancelled" and endless.token_ids
    assert first != second


def _unlike_calls():
    model = tiny()
    usual = {"prompts": PROMPTS[1:3], "max_new_tokens": 3}
    with sharded(model) as engine:
        for change, message in [
            ({"prompts": PROMPTS[2:4]}, "differ in the prompts"),
            ({"prompts": []}, "prompts that were accepted: 2 and 0"),
            ({"max_new_tokens": 4}, "max_new_tokens: 3 and 4"),
            ({"temperature": 0.5}, r"temperature: 0\.0 and 0\.5"),
            ({"seed": 1}, "differ in seed"),
            ({"stop_token_ids": [7]}, "stop_token_ids"),
        ]:
            if is_last() and change == {"prompts": []}:
                with pytest.raises(ValueError, match="is empty"):
                    engine.generate([[1], []], 3)
                continue
            with pytest.raises(RuntimeError, match=f"every rank must make the same calls.*{message}"):
                engine.generate(**usual | (change if is_last() else {}))
        assert ids(engine.generate(**usual)) == [stock_tokens(model, prompt, 3) for prompt in PROMPTS[1:3]]
        weight = model.model.layers[0].self_attn.v_proj.weight.data
        weight.mul_(-1 if is_last() else 1)
        with pytest.raises(RuntimeError, match="differ in the weights"):
            engine.generate(**usual)
        weight.mul_(1 if is_last() else -1)  # now every rank has changed, and no page may be used again
        assert ids(engine.generate(**usual)) == [stock_tokens(model, prompt, 3) for prompt in PROMPTS[1:3]]


def test_unlike_calls_fail_on_every_rank_and_disturb_no_later_one(ranks):
    ranks.run(_unlike_calls)


def _an_overflow():
    model, stem = overflowing(), list(range(3, 51))
    with sharded(model, prefix_cache=False) as engine:
        wanted = engine.submit([*stem, 100], 4).result(PATIENCE)
    with sharded(model) as engine:
        bad, good = engine.submit([*stem, OVERFLOW], 4), engine.submit([*stem, 100], 4)
        with pytest.raises(RuntimeError, match="not finite"):
            bad.result(PATIENCE)
        assert good.result(PATIENCE) == wanted


def test_an_overflow_fails_one_request_on_every_rank(ranks):
    ranks.run(_an_overflow)


def _grammars():
    """The last rank's core has yet to compile the grammar when the others have, and every rank must wait for it."""
    with sharded(tokenizer=byte_level()) as engine, pytest.MonkeyPatch.context() as patch:
        matchers, polls = engine._client.core.matchers, count()
        if is_last():
            patch.setattr(
                matching, "_status", lambda each, real=matching._status: real(each) if next(polls) > 3 else None
            )
        plain, coded = engine.submit([7, 8], 12, ignore_eos=True), engine.submit([7], 12, 1.0, regex="[a-f]{9}")
        with pytest.raises(RuntimeError, match="differ in json_schema or regex"):
            engine.generate([[7]], 3, regex="a" if is_last() else "b")
        assert re.fullmatch("[a-f]{9}", coded.result(PATIENCE).text)
        assert not matchers.matching
        return plain.result(PATIENCE), coded.result(PATIENCE)


def test_a_grammar_starts_at_the_same_step_on_every_rank(ranks):
    alike(ranks.run(_grammars))


def _pauses():
    """One rank is late with its pause, and the others have left theirs by then."""
    model = tiny(max_position_embeddings=4096)
    with sharded(model, pages=256) as engine:
        with engine.paused():
            pass
        states, request = watch_requests(engine), engine.submit(PROMPTS[0], 4000)
        next(stream := request.stream())
        time.sleep(0.3 * is_last())
        with engine.paused():
            before = states[0].tokens.copy()
            model.model.layers[0].self_attn.v_proj.weight.data[:64] *= -1
        while len(states[0].tokens) < len(before) + 5:
            next(stream)
        request.cancel()
        request.result(PATIENCE)
        assert states[0].tokens[len(before) :][:5] == stock_tokens(model, PROMPTS[0] + before, 5)
    return before


def test_a_pause_stops_every_rank_at_one_step(ranks):
    alike(ranks.run(_pauses))


def _unlike_engines():
    other = tiny()
    other.model.layers[1].mlp.up_proj.weight.data[-1, -1] += 1e-6
    for change, message in [
        ({"max_batch": 3}, "max_batch: 4 and 3"),
        ({"pages": 32}, "kv_cache_bytes"),
        ({"model": other}, "differ in the weights"),
        ({"model": tiny(rms_norm_eps=0.1)}, r"config\.rms_norm_eps"),
        ({"model": tiny().half(), "pages": 128}, "dtype"),
    ]:
        with pytest.raises(ValueError, match=f"every rank must make the same engine.*{message}"):
            sharded(**change if is_last() else {})
    with pytest.raises(ValueError if is_last() else RuntimeError, match="max_batch is 0"):
        sharded(max_batch=0 if is_last() else 4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(startup, "free_bytes", lambda _: 1 << (20 if is_last() else 30))
        with pytest.raises(ValueError, match="room for at most 1048576"):
            sharded()


def test_unlike_engines_are_refused_on_every_rank(ranks):
    ranks.run(_unlike_engines)


def _kinds_of_group(folder):
    import warploom.integrations.distributed  # noqa: F401

    pair, alone = dist.new_group([0, dist.get_world_size() - 1]), dist.new_group([0])
    tokens, comm = [], wl.Communicator(timeout=PATIENCE)
    for group in comm, comm, dist.new_group(backend="warploom"), pair, alone:
        if group == dist.GroupMember.NON_GROUP_MEMBER:
            with pytest.raises(ValueError, match="does not include this rank"):
                wl.Engine(folder, group=group)
            continue
        with wl.Engine(folder, group=group, max_batch=1, max_step_tokens=16) as engine:
            tokens += ids(engine.generate(PROMPTS[2:3], 4))
            if group is comm:
                with pytest.raises(ValueError, match="another engine is using"):
                    sharded(group=comm)
    return tokens


def test_a_folder_over_every_kind_of_group(ranks, tmp_path):
    (model := model_of("llama")).save_pretrained(tmp_path)
    assert alike([*chain(*ranks.run(_kinds_of_group, tmp_path))]) == stock_tokens(model, PROMPTS[2], 4)


def _idle_and_then_absent():
    with sharded(group=wl.Communicator(timeout=PATIENCE)) as engine:
        engine._client.lockstep.tp.link.seconds = 1.0
        time.sleep(1.5)
        dist.barrier()
        engine.generate(PROMPTS[1:2], 1)
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match="rank 1 did not make the same call to its engine within 1 s"):
                engine.generate(PROMPTS[1:2], 1)
        dist.barrier()
        with pytest.raises(RuntimeError, match="every rank must make a new one" if dist.get_rank() == 0 else "lost"):
            engine.generate(PROMPTS[1:2], 1)


def test_an_idle_engine_never_times_out_but_a_call_that_others_skip_does(ranks):
    ranks.run(_idle_and_then_absent)


def _a_step_fails_on_one_rank():
    def fail(*_):
        raise torch.OutOfMemoryError("no room")

    with sharded() as engine:
        if is_last():
            steps = engine._client.core.runner.decoder.steps
            steps[2] = steps[2]._replace(sublayer=fail)
        with pytest.raises(RuntimeError, match="no room" if is_last() else "has lost rank") as caught:
            engine.generate(PROMPTS, 5)
        dist.barrier()
    with sharded() as engine:
        engine.generate(PROMPTS[1:2], 1)
        if is_last():
            engine.close()
        with pytest.raises(RuntimeError, match="closed"):
            engine.generate(PROMPTS[1:2], 1)
    return str(caught.value)


def assert_the_last_rank_is_named(messages):
    """A rank may hear of it from another, before it notices for itself."""
    assert any(re.search(f"(rank|and) {len(messages)}\\b", message) for message in messages), messages


def test_a_rank_that_fails_or_closes_fails_the_others_at_once(ranks):
    assert_the_last_rank_is_named(ranks.run(_a_step_fails_on_one_rank, timeout=60)[:-1])


def _the_last_rank_dies(device, report):
    """Between agreeing on a step and launching it."""
    model = tiny().to(device, torch.bfloat16)
    with sharded(model, group=wl.Communicator(timeout=10 if device == "cuda" else PATIENCE)) as engine:
        gate = Gate(engine) if is_last() else None
        request = engine.submit(PROMPTS[0], 100)
        if gate:
            gate.hold_after(5)
            engine._client.core.runner.drain()  # or the others would sit out the timeout in the step before
            os._exit(0)
        with pytest.raises(RuntimeError) as caught:
            list(request.stream())
        with open(report, "a") as file:
            print(type(caught.value.__cause__).__name__, repr(caught.value), file=file)


def assert_death_is_reported(ranks, device, report):
    with pytest.raises(AssertionError, match="died with exit code 0"):
        ranks.run(_the_last_rank_dies, device, report)
    lines = report.read_text().splitlines()
    assert len(lines) == ranks.world - 1 and all(line.startswith("CommunicatorError") for line in lines)
    assert_the_last_rank_is_named(lines)


def test_a_rank_that_dies_fails_the_others(ranks, tmp_path):
    assert_death_is_reported(ranks, "cpu", tmp_path / "report")


def _against_the_groups_own_sums(device):
    """First on the kernels and then on NCCL. Tokens may part at a near tie, and logits with them."""
    model, comm, before = model_of("biases"), wl.Communicator(timeout=30), wl.stats().collectives
    with pytest.MonkeyPatch.context() as patch:
        tokens, logits, allowed, _ = assert_within_contract(model, device, torch.bfloat16, patch, group=comm)
    served = wl.stats().collectives - before
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setenv("NCCL_P2P_DISABLE", "1")
        patch.delenv("WARPLOOM_STRICT", raising=False)
        narrow = model.to(device, torch.bfloat16)
        theirs, wanted, _ = generate_with_logits(narrow, patch, group=dist.group.WORLD, graphed=False)
    assert wl.stats().collectives - before == served
    same_past = torch.tensor([a[:at] == b[:at] for a, b in zip(tokens, theirs, strict=True) for at in range(NEW)])
    assert (logits - wanted).cpu()[same_past].abs().max() <= allowed
    return served, logits.cpu().numpy().tobytes()


@pytest.mark.gpu
def test_two_processes_on_the_kernels_against_nccl():
    served, _ = alike(run_ranks(_against_the_groups_own_sums, 2, "cuda", backend="nccl", env=nccl_on_one_gpu))
    # Captured once each: three sizes of mixed step, of decoding step and of sampling, with two layers; and one slab.
    assert served == 3 * 4 + 3 * (4 + 1) + 3 * 1 + 1


def _by_name(folder, whole_bytes):
    before = torch.cuda.memory_allocated()
    with wl.Engine(folder, group=dist.group.WORLD, max_batch=1, max_step_tokens=16) as engine:
        assert 0.5 < (torch.cuda.memory_allocated() - before) / whole_bytes < 0.6
        stats, tokens = wl.stats(), ids(engine.generate(PROMPTS[2:3], 4, temperature=1.0))
        assert not engine._client.lockstep.tp.comm.fallback and wl.stats() == stats  # so the steps only replayed graphs
    return tokens


@pytest.mark.gpu
def test_two_processes_of_the_backend_load_only_their_shards(tmp_path):
    (model := tiny(intermediate_size=16384).bfloat16()).save_pretrained(tmp_path)
    whole_bytes = sum(weight.nbytes for weight in model.parameters())
    (tokens,) = alike(run_ranks(_by_name, 2, tmp_path, whole_bytes, backend="warploom", env=nccl_on_one_gpu))
    assert len(tokens) == 4


@pytest.mark.gpu
def test_a_process_that_dies_on_a_gpu_fails_the_other(tmp_path):
    with Ranks(2) as ranks:
        assert_death_is_reported(ranks, "cuda", tmp_path / "report")
