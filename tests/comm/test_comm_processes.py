"""Communicators between real processes: set-up, faults and fallbacks. On one GPU the processes take turns."""

import os
import warnings
from unittest.mock import Mock

import comm_cases as cases
import pytest
import torch
import torch.distributed as dist
from ranks import Ranks, nccl_on_one_gpu, run_ranks

import warploom as wl
from warploom.comm import bootstrap
from warploom.comm.kernels import plan
from warploom.runtime.cache import CacheMiss

WORKSPACE = 4 << 20


@pytest.fixture
def processes(device, gloo):
    if device == "cpu":
        yield gloo
        return
    with Ranks(2) as ranks:
        yield ranks


def _pair():
    """The first two ranks. A group of its own, since a timeout breaks Gloo's connections."""
    return dist.new_group([0, 1])


def _disagree(device):
    me, messages, group = dist.get_rank(), [], _pair()
    calls = [
        lambda comm: comm.all_reduce(torch.ones(8 + (me == 1), device=device)),
        lambda comm: comm.all_reduce(torch.ones(8, device=device), "max" if me == 1 else "sum"),
        lambda comm: comm.all_reduce(torch.ones(8, dtype=cases.F16 if me else cases.BF16, device=device)),
        lambda comm: comm.barrier() if me else comm.broadcast(torch.ones(8, device=device)),
        lambda comm: comm.all_to_all(*torch.ones(2, 8, device=device), [4, 4], [4, 4] if me else [5, 3]),
    ]
    for call in calls if me < 2 else ():
        comm = wl.Communicator(group, device=device, workspace_bytes=WORKSPACE)
        with pytest.raises(wl.CommunicatorError) as raised:
            call(comm)
            torch.cuda.synchronize()
            comm.check()
        with pytest.raises(wl.CommunicatorError, match="cannot be used again"):
            comm.barrier()
        messages.append(str(raised.value))
    return messages


def test_ranks_that_disagree_are_told_both_calls(device, processes):
    size, op, dtype, collective, splits = processes.run(_disagree, device)[0]
    assert "rank 0 called all_reduce(8 elements" in size and "rank 1 called all_reduce(9 elements" in size
    assert "op='sum'" in op and "op='max'" in op
    assert "torch.bfloat16" in dtype and "torch.float16" in dtype
    assert "broadcast(" in collective and "rank 1 called barrier()" in collective
    assert "rank 0 expected 4 elements from rank 0, which sent 5" in splits


def _lose_a_rank(device, how):
    group = _pair()
    if dist.get_rank() > 1:
        return None
    comm = wl.Communicator(group, device=device, timeout=1.5, workspace_bytes=WORKSPACE)
    tensor = comm.empty(4096).fill_(1)
    dist.barrier(group)
    if comm.rank == 1:
        if how == "dies":
            os._exit(0)
        return None
    cause = "hung up" if (how, device) == ("dies", "cpu") else r"did not join a collective within 1\.5 s"
    with pytest.raises(wl.CommunicatorError, match=f"^rank 1 {cause}"):
        comm.all_reduce(tensor, algorithm="two_shot")
        torch.cuda.synchronize()
        comm.check()
    assert torch.ones(3, device=device).sum() == 3
    if how == "dies":  # only failures come back from a run in which a rank has died
        raise SystemExit("rank 0 was told")
    return "told"


def test_a_rank_that_skips_a_call_is_named(device, processes):
    assert processes.run(_lose_a_rank, device, "skips")[0] == "told"


def test_a_rank_that_dies_is_named(device):
    with pytest.raises(AssertionError, match=r"SystemExit: rank 0 was told"):
        run_ranks(_lose_a_rank, 2, device, "dies")


def _call_in_turn(callers):
    """Each makes its call once those before it have given up."""
    comm, cause = wl.Communicator(dist.new_group(), device="cpu", timeout=0.5), None
    for caller in callers:
        dist.barrier()
        if comm.rank == caller:
            with pytest.raises(wl.CommunicatorError) as raised:
                comm.barrier()
            cause = str(raised.value)
    dist.barrier()
    return cause


def test_a_rank_that_gave_up_first_does_not_take_the_blame(gloo):
    second, first, last = gloo.run(_call_in_turn, (1, 0, 2))
    assert first.startswith("ranks 0 and 2 did not join a collective within 0.5 s") and "hung up" not in first
    assert second.startswith("rank 2 did not join a collective within 0.5 s") and "; rank 1 hung up" in second
    assert last.startswith("ranks 0 and 1 hung up") and "within" not in last


def _die_before_a_call():
    comm = wl.Communicator(device="cpu")
    if comm.rank == 1:
        os._exit(0)
    comm.barrier()


def test_every_survivor_names_the_dead_rank_alone_and_at_once():
    with pytest.raises(AssertionError) as raised:
        run_ranks(_die_before_a_call, 3)
    assert str(raised.value).count("CommunicatorError: rank 1 hung up") == 2


def _different_workspaces():
    with pytest.raises(ValueError, match="workspace_bytes must be the same on every rank"):
        wl.Communicator(device="cpu", workspace_bytes=WORKSPACE * (1 + dist.get_rank()))
    group = dist.new_group([1])
    if dist.get_rank() != 1:
        with pytest.raises(TypeError, match="group must be a process group that this rank is in"):
            wl.Communicator(group)
        return
    tensor = torch.tensor([1.0, 2.0])
    wl.Communicator(group, device="cpu").all_reduce(tensor, "avg", residual=torch.ones(2))
    assert tensor.tolist() == [2, 3]


def test_set_up_errors_and_a_group_of_one(gloo):
    gloo.run(_different_workspaces)


def _fail_on_one_rank():
    together = bootstrap.Bootstrap(dist.group.WORLD, torch.device("cpu")).together
    assert together("counting", dist.get_rank) == dist.get_rank()
    for error, raised in (
        (RuntimeError, bootstrap.Unavailable),
        (TypeError, bootstrap.Unavailable),
        (CacheMiss, CacheMiss),
    ):
        step = Mock(side_effect=error("the cause\nand a trace") if dist.get_rank() == 1 else None)
        with pytest.raises(raised, match=r"^loading failed on rank 1: the cause$"):
            together("loading", step)


def test_a_step_that_fails_on_one_rank_fails_on_all(gloo):
    gloo.run(_fail_on_one_rank)


def _some_cases(comm):
    def run(case, **options):
        results = cases.alone(case, comm, **options)
        comm.check()
        return results

    results = cases.run_all(list(cases.moves())[-8:], run)
    for algorithm in ("auto", *comm.algorithms):
        results += [
            run(cases.all_reduce, shape=(600, 1024), algorithm=algorithm, layout=each) for each in ("peer", "mixed")
        ]
        results += [run(cases.fused, shape=(3, 1001), algorithm=algorithm)]
        results += [run(cases.overflow, dtype=cases.F16, policy="saturate", algorithm=algorithm)]
    return results


def _against_nccl():
    comm = wl.Communicator(workspace_bytes=WORKSPACE)
    assert comm.fallback is None and comm.algorithms == ("one_shot", "two_shot", "ring"), comm
    assert wl.stats().collectives == 0, "the self-test's calls were counted"
    with pytest.raises(ValueError, match="the group has no backend for it"):
        comm.all_reduce(torch.ones(3))
    results = _some_cases(comm)
    comm.all_reduce(comm.empty(64)[:0], algorithm="two_shot")
    assert len(comm._transport.mappings) <= 8, "dropped tensors stay mapped"
    specials = torch.tensor([0.0, -0.0, torch.nan, 1e-40, -1e-40, 1.5], device="cuda").bfloat16().repeat(1, 700)
    ours, theirs, graph = specials.clone(), specials.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        comm.all_reduce(ours)
        with pytest.raises(RuntimeError, match="cannot be captured"):
            comm.empty(8)
    for _ in range(2):
        graph.replay(), dist.all_reduce(theirs)
    assert cases.same_bits(ours.nan_to_num(), theirs.nan_to_num()) and torch.equal(ours.isnan(), theirs.isnan())
    return results


def _expandable(rank):
    return nccl_on_one_gpu(rank) | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


@pytest.mark.gpu
def test_the_kernels_between_processes_agree_with_nccl():
    for results in zip(*run_ranks(_against_nccl, 2, backend="nccl", env=_expandable), strict=True):
        cases.assert_agree(results)


def _a_subgroup_and_then_the_world():
    pair = dist.new_group([0, 2])
    for group in [pair, None] if dist.get_rank() != 1 else [None]:
        with wl.Communicator(group, workspace_bytes=WORKSPACE) as comm:
            assert comm.fallback is None, comm
            cases.alone(cases.all_reduce, comm, (64, 1024), algorithm="two_shot", layout="mixed")


@pytest.mark.gpu
def test_ranks_that_are_in_different_numbers_of_groups():
    run_ranks(_a_subgroup_and_then_the_world, 3, timeout=40)


def _infos(count=2, **last):
    info = bootstrap.PeerInfo(("host", "boot"), WORKSPACE, None)
    return [info] * (count - 1) + [info._replace(**last)]


@pytest.mark.parametrize(
    ("infos", "reason"),
    [
        (_infos(2), None),
        (_infos(8, no_nvls=True), None),
        (_infos(1), "the kernels take 2 to 8 ranks, and the group has 1"),
        (_infos(9), "the kernels take 2 to 8 ranks, and the group has 9"),
        (_infos(16, node=("other", "boot")), "the ranks are on 2 nodes"),
        (_infos(2, node=("host", "another machine of that name")), "the ranks are on 2 nodes"),
        (_infos(4, fallback_reason="it opted out"), "on rank 3, it opted out"),
    ],
)
def test_fallback_reasons(infos, reason):
    assert bootstrap.fallback_reason(infos) == reason


@pytest.mark.parametrize(
    ("name", "value", "fallback_reason", "no_nvls"),
    [
        ("NCCL_P2P_DISABLE", "1", "NCCL_P2P_DISABLE is set", False),
        ("NCCL_P2P_DISABLE", " 0", None, False),
        ("NCCL_P2P_LEVEL", "loc", "NCCL_P2P_LEVEL forbids peer access", False),
        ("NCCL_P2P_LEVEL", "NVL", None, False),
        ("NCCL_NVLS_ENABLE", "0", None, True),
        ("NCCL_NVLS_ENABLE", "2", None, False),
    ],
)
def test_nccl_s_opt_outs_are_honoured(monkeypatch, name, value, fallback_reason, no_nvls):
    monkeypatch.setattr(bootstrap, "os", Mock(environ={name: value}))
    monkeypatch.setattr(bootstrap, "unsupported", lambda device: None)
    monkeypatch.setattr(bootstrap, "describe_gpu", Mock())
    monkeypatch.setattr(torch.cuda, "get_device_properties", Mock())
    info = bootstrap.peer_info(torch.device("cuda", 0), WORKSPACE)
    assert (info.fallback_reason, info.no_nvls) == (fallback_reason, no_nvls)


def _opted_out():
    comm = wl.Communicator(workspace_bytes=WORKSPACE)
    assert "NCCL_P2P_DISABLE" in comm.fallback
    with pytest.warns(wl.FallbackWarning, match="NCCL_P2P_DISABLE"):
        comm.barrier()
    with warnings.catch_warnings(action="ignore"):
        results = _some_cases(comm)
        cases.alone(cases.overflow, comm, cases.F16, "scale")
        cases.alone(cases.special_values, comm, cases.BF16, "max", "auto")
    assert wl.stats().collectives == 0 < wl.stats().fallbacks
    return results


@pytest.mark.gpu
def test_one_rank_s_opt_out_sends_all_through_nccl():
    def env(rank):
        return nccl_on_one_gpu(rank) | {"NCCL_P2P_DISABLE": str(rank)}

    for results in zip(*run_ranks(_opted_out, 2, backend="nccl", env=env), strict=True):
        cases.assert_agree(results)


def _with_a_switch(fault):
    plan.MULTIMEM = cases.EMULATED_MULTIMEM.replace("FAULT", str(fault))
    real = bootstrap.Bootstrap.map
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bootstrap.Bootstrap, "map", lambda *args: real(*args)._replace(multicast=1))
        comm = wl.Communicator(workspace_bytes=WORKSPACE)
    if fault:
        with pytest.raises(ValueError, match=r"the self-test of nvls failed on rank 0: nvls got \d+ of \d+ sums wrong"):
            comm.all_reduce(torch.ones(8, device="cuda"), algorithm="nvls")
    for algorithm in comm.algorithms:
        cases.alone(cases.all_reduce, comm, (70_001,), algorithm=algorithm)
    return comm.algorithms


def _with_broken_peer_traffic():
    def astray(self, nbytes):
        mapping = real(self, nbytes)
        mapping.addresses[1 - self.rank] = sink.data_ptr()
        return mapping

    real, sink = bootstrap.Bootstrap.map, torch.zeros(WORKSPACE, dtype=torch.uint8, device="cuda")
    bootstrap.Bootstrap.map, bootstrap.SELF_TEST_SECONDS = astray, 0.3
    comm = wl.Communicator(workspace_bytes=WORKSPACE)
    with pytest.warns(wl.FallbackWarning, match="self-test"):
        cases.alone(cases.all_reduce, comm, (1000,))
    return comm.fallback


@pytest.mark.gpu
def test_only_what_passes_its_self_test_is_used():
    with Ranks(2) as ranks:
        assert all("nvls" in names for names in ranks.run(_with_a_switch, 0))
        assert ranks.run(_with_a_switch, 1) == [("one_shot", "two_shot", "ring")] * 2
        first, second = ranks.run(_with_broken_peer_traffic)
    assert first == second and "the self-test of one_shot, two_shot, ring failed on rank 0: rank 1 did not" in first
