"""torch.distributed's own calls on two ranks."""

import os
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from backend_routes import expecting
from torch.distributed import distributed_c10d as c10d

import warploom as wl
from warploom.integrations.distributed import group as distributed_group

Op = dist.ReduceOp
SLEEP_CYCLES = 50_000_000  # tens of milliseconds: long after a call that did not wait would have run


class Tagged(torch.Tensor):
    pass


def numbers(device, *shape, dtype=torch.float32):
    """Both ranks' tensors, and this one's. Their sums and halves are exact in every dtype."""
    both = torch.randint(-9, 10, (2, *shape)).to(device, dtype)
    return both, both[dist.get_rank()].clone()


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    return found


def reductions(device):
    found = []
    for dtype, op, reduce in [
        (torch.float32, Op.AVG, torch.mean),
        (torch.bfloat16, Op.SUM, torch.sum),
        (torch.float16, Op.MAX, torch.amax),
        (torch.float32, Op.MIN, torch.amin),
    ]:
        both, mine = numbers(device, 2, 37, dtype=dtype)
        total, single, listed = reduce(both, 0), mine.new_empty(37), mine.new_empty(37)
        dist.reduce_scatter_tensor(single, mine.flatten(), op)
        dist.reduce_scatter(listed, list(mine), op)
        dist.all_reduce(mine, op)
        found += same([mine, single, listed], [total, total[dist.get_rank()], total[dist.get_rank()]])
    both, mine = numbers(device, 5)
    dist.all_reduce(weight := torch.nn.Parameter(mine))
    dist.all_reduce(tagged := both[dist.get_rank()].clone().as_subclass(Tagged))
    return found + same([weight, tagged.as_subclass(torch.Tensor)], [both.sum(0)] * 2)


def movements(device):
    rank = dist.get_rank()
    both, mine = numbers(device, 4, 3, dtype=torch.int64)
    gathered, in_place, listed, swapped = (torch.zeros_like(like) for like in (both, both, both, mine))
    dist.all_gather_into_tensor(gathered.view(8, 3), mine)
    in_place[rank] = mine
    dist.all_gather_into_tensor(in_place.view(8, 3), in_place[rank])
    dist.all_gather(list(listed), mine)
    dist.all_to_all_single(swapped, mine)
    uneven = mine.new_zeros([2, 6][rank], 3)  # each sends one row to rank 0, and three to rank 1
    dist.all_to_all_single(uneven, mine, [[1, 1], [3, 3]][rank], [1, 3])
    dist.broadcast(mine, 1)
    halves, rows = (part[rank].flatten(0, 1) for part in (both.chunk(2, 1), both.split([1, 3], 1)))
    return same([gathered, in_place, listed, swapped, uneven, mine], [both, both, both, halves, rows, both[1]])


def uneven_lists_and_gaps(device):
    rank = dist.get_rank()
    both, mine = numbers(device, 4, 3)
    taken = [mine.new_zeros([1, 3][rank], 3) for _ in range(2)]
    with expecting("all_to_all", "all_reduce"):
        dist.all_to_all(taken, list(mine.split([1, 3])))
        dist.all_reduce(mine[:, 1])
    same(taken, list(both.split([1, 3], 1)[rank]))
    same([mine[:, 1], mine[:, ::2]], [both[:, :, 1].sum(0), both[rank, :, ::2]])


def splits_of_other_types(device):
    both, mine = numbers(device, 4)
    for splits in (np.array([2, 2]), list(torch.tensor([2, 2])), (2, 2)):
        with expecting("all_to_all"):
            dist.all_to_all_single(swapped := torch.zeros_like(mine), mine, splits, splits)
        same(swapped, both.chunk(2, 1)[dist.get_rank()].flatten())


def a_backward_pass_refuses_what_a_call_overwrote(device):
    both, mine = numbers(device, 4)
    weight, spare = torch.ones_like(mine, requires_grad=True), both.flatten().clone()
    for name, written, read, call in [
        ("all_gather", spare, mine, lambda: dist.all_gather(list(spare.chunk(2)), mine)),
        ("all_gather", spare, mine, lambda: dist.all_gather_into_tensor(spare, mine)),
        ("reduce_scatter", mine, spare, lambda: dist.reduce_scatter_tensor(mine, spare)),
        ("all_to_all", mine, spare, lambda: dist.all_to_all_single(mine, spare[:4])),
        ("broadcast", mine, spare, lambda: dist.broadcast(mine, 0)),
        ("all_reduce", mine, spare, lambda: dist.all_reduce(mine)),
        (None, mine, spare, lambda: dist.all_reduce(mine, Op.PRODUCT)),
    ]:
        spoiled, sound = ((weight * tensor[:4]).sum() for tensor in (written, read))
        with expecting(*filter(None, [name])):
            call()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            spoiled.backward()
        same(torch.autograd.grad(sound, weight)[0], read[:4])


def coalesced(device):
    both, mine = numbers(device, 2, 6)
    gathered, scattered = torch.empty_like(both[0]), mine.new_empty(3)
    with expecting("all_gather", "reduce_scatter", "all_reduce", "all_reduce"):
        with dist._coalescing_manager():
            dist.all_gather_into_tensor(gathered.view(-1), mine[0])
        with dist._coalescing_manager():
            dist.reduce_scatter_tensor(scattered, mine[0])
        with dist._coalescing_manager(async_ops=True) as manager:
            for row in mine:
                dist.all_reduce(row)
        manager.wait()
    same([gathered, scattered, mine], [both[:, 0], both[:, 0].sum(0).chunk(2)[dist.get_rank()], both.sum(0)])
    if device == "cuda":  # with a device, the calls are one launch of NCCL's
        with expecting(), dist._coalescing_manager(device=mine.device, async_ops=True) as manager:
            dist.all_reduce(mine)
        manager.wait()
        same(mine, 2 * both.sum(0))


def all_else_goes_to_the_inner_group(device):
    rank = dist.get_rank()
    with expecting():
        for dtype, op, reduce in [(torch.int32, Op.SUM, torch.sum), (torch.float32, Op.PRODUCT, torch.prod)]:
            both, mine = numbers(device, 5, dtype=dtype)
            dist.all_reduce(mine, op)
            same(mine, reduce(both, 0).to(dtype))
        both, mine = numbers(device, 5)
        gathered, got = torch.zeros_like(both), torch.empty_like(mine)
        dist.gather(mine, list(gathered) if rank == 0 else None, 0)
        same(gathered, both * (rank == 0))
        dist.scatter(got, list(both.flip(0)) if rank == 1 else None, 1)
        same(got, both[1 - rank])
        dist.send(mine, 1) if rank == 0 else dist.recv(mine, 0)
        same(mine, both[0])
        dist.reduce(mine, 0)
        assert rank or torch.equal(mine, 2 * both[0])
        dist.group.WORLD.allreduce(got, Op.MAX).wait()  # a short form
        same(got, both.amax(0))

        both, mine = numbers(device, 1 << 21)  # more than NCCL buffers: unfused, both ranks would wait in the send
        got = torch.empty_like(mine)
        batch = [dist.P2POp(dist.isend, mine, 1 - rank), dist.P2POp(dist.irecv, got, 1 - rank)]
        assert type(batch[0].group) is dist.ProcessGroup
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        same(got, both[1 - rank])


def objects_and_cpu_tensors(device):
    rank, world = dist.get_rank(), dist.group.WORLD
    assert dist.get_backend() == world.name() == "warploom"
    assert c10d._find_pg_by_ranks_and_tag("", [0, 1]) is world
    assert c10d._resolve_process_group(world.group_name) is world
    assert c10d._resolve_process_group(world._inner.group_name) is world._inner
    world._inner.get_group_store().set(f"key{rank}", "value")
    for group in (world, world._inner):
        gathered, sent = [None, None], [{"rank": rank}]
        dist.all_gather_object(gathered, "x" * rank, group)
        dist.broadcast_object_list(sent, 1, group)
        dist.all_reduce(total := torch.ones(2), group=group)
        assert (gathered, sent, total.tolist(), dist.get_rank(group)) == (["", "x"], [{"rank": 1}], [2, 2], rank)
    dist.all_reduce(sparse := torch.eye(2)[rank].to_sparse())
    same(sparse.to_dense(), torch.ones(2))
    comm = wl.Communicator(world, device="cpu")
    comm.all_reduce(total)
    assert total.tolist() == [4, 4]


def works_and_futures(device):
    both, mine = numbers(device, 3, 1000)
    with expecting(*["all_reduce"] * 3):
        first, second, third = (dist.all_reduce(row, async_op=True) for row in mine)
    doubled = second.get_future().then(lambda future: future.value()[0] * 2)
    assert first.wait() and third.wait(timedelta(seconds=20)) and third.is_completed()
    same([first.result()[0], doubled.wait() / 2, mine[2]], list(both.sum(0)))


def streams(device):
    """Each step would read or write too early if a wait were missing."""
    both, mine = numbers(device, 4, 1000)
    late, one, other = torch.zeros_like(mine), torch.cuda.Stream(), torch.cuda.Stream()
    dist.all_reduce(late[0].clone())
    torch.cuda.synchronize()
    with torch.cuda.stream(one):
        torch.cuda._sleep(SLEEP_CYCLES)
        late.copy_(mine)
        works = [dist.all_reduce(row, async_op=True) for row in late[:2]]
        dist.all_reduce(late[2])
    with torch.cuda.stream(other):
        works[0].wait()
        waited = late[0].clone()
    future = works[1].get_future().then(lambda future: future.value()[0].clone())
    dist.all_reduce(late[3])  # on a third stream, where only the order of the group's calls holds it back
    found = [waited, future.wait(), *late[2:].clone()]
    other.synchronize()
    same(found, list(both.sum(0)))


def graphs(device):
    both, mine = numbers(device, 2, 1000)
    dist.all_reduce(static := mine.clone())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"), expecting("all_reduce", "all_reduce"):
        work = dist.all_reduce(static[0], async_op=True)
        dist.all_reduce(static[1])
        work.wait()
    for scale in (1, 2):
        static.copy_(mine * scale)
        graph.replay()
        dist.all_reduce(static)
        same(static, both.sum(0) * 2 * scale)


def a_subgroups_life(device):
    rank, registered = dist.get_rank(), set(c10d._world.pg_map)
    pair, alone = dist.new_group([0, 1]), dist.new_group([1])
    both, mine = numbers(device, 8)
    capturing = mock.patch.object(distributed_group, "capturing", return_value=True)
    with capturing, pytest.raises(RuntimeError, match="once before the capture"):
        dist.all_reduce(mine, group=pair)
    with expecting("all_reduce"), torch.inference_mode(), torch.device("meta"):  # neither may reach the workspace
        dist.all_reduce(mine, group=pair)
    with expecting("broadcast"):
        dist.broadcast(mine, 1, pair)
    dist.barrier(pair)
    same(mine, both.sum(0))
    if device == "cuda" and torch.__version__ < "2.15":
        assert not pair._get_backend(mine.device)._is_initialized(), "NCCL was started for nothing"
    with expecting():
        pair._stream.comm.fallback = "the ranks are on several nodes"
        with mock.patch.dict(os.environ, WARPLOOM_STRICT="0"), pytest.warns(wl.FallbackWarning, match="several nodes"):
            dist.all_reduce(mine, group=pair)
        if rank == 1:
            dist.all_reduce(mine, group=alone)
    same(mine, 2 * both.sum(0))
    for group in (pair, alone):
        dist.destroy_process_group(group)
    assert set(c10d._world.pg_map) == registered


def the_barrier_holds_the_host(device):
    folder = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(folder)
    mark = Path(folder[0], "arrived")
    if device == "cuda":
        torch.cuda._sleep(SLEEP_CYCLES)
    if dist.get_rank() == 1:
        time.sleep(0.3)
        mark.touch()
    dist.barrier(device_ids=[0] if device == "cuda" else None)
    assert device == "cpu" or torch.cuda.current_stream().query()
    if dist.get_rank() == 0:
        mark.unlink()
        mark.parent.rmdir()


def a_missing_rank_times_out(device):
    _, mine = numbers(device, 8)
    dist.all_reduce(mine)  # compiling the kernels could outlast the short timeout
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=3))
    dist.all_reduce(mine, group=group)
    dist.barrier(group)
    if dist.get_rank() == 0:
        with pytest.raises(wl.CommunicatorError, match="rank 1 did not join a collective within 3 s"):
            dist.all_reduce(mine, group=group)
            dist.barrier(group)
    dist.barrier()
    dist.destroy_process_group(group)


def destroying_a_group_raises_its_last_call_s_fault(device):
    _, mine = numbers(device, 8)
    dist.all_reduce(mine)  # compiling the kernels could outlast the short timeout
    dist.barrier()
    registered, group = set(c10d._world.pg_map), dist.new_group(timeout=timedelta(seconds=3))
    dist.all_reduce(mine, group=group)
    if dist.get_rank() == 0:
        with pytest.raises(wl.CommunicatorError, match="rank 1 did not join a collective within 3 s"):
            dist.all_reduce(mine, group=group)
            dist.destroy_process_group(group)
    dist.barrier()
    dist.destroy_process_group(group)
    assert set(c10d._world.pg_map) == registered


def starting_again(device, store):
    """As users run it, with nothing patched."""
    rank = dist.get_rank()
    dist.destroy_process_group()
    assert not c10d._world.pg_map
    dist.init_process_group("warploom", init_method=f"file://{store}", rank=rank, world_size=2)
    before = wl.stats().collectives
    for _ in range(2):
        dist.all_reduce(total := torch.ones(3, device=device))
        counted, before = wl.stats().collectives - before, wl.stats().collectives
    return total.tolist(), counted
