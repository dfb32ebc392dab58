"""Bad arguments: each gets its message before anything is sent, and leaves the communicator as it was."""

import math
import re
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import warploom as wl
from warploom.comm import checks

ones, rms = torch.ones, lambda weight: wl.Norm.rms(weight, 1e-5)


class Subclass(torch.Tensor):
    pass


def _unmergeable():
    return ones([3] * 7)[(slice(2),) * 7].permute(*range(6, -1, -1))


# Each takes a communicator of three ranks and a tensor of six ones.
TYPE_ERRORS = {
    "tensor must be a tensor, not list": lambda c, t: c.all_reduce([t]),
    "tensor must be a dense tensor": lambda c, t: c.broadcast(t.to_sparse()),
    "tensor has dtype torch.int64, but must be torch.float32 or": lambda c, t: c.all_reduce(t.long()),
    "output has dtype torch.float64": lambda c, t: c.reduce_scatter(ones(2).double(), t.double()),
    "input has dtype torch.float16, but must be torch.float32": lambda c, t: c.all_gather(t, ones(2).half()),
    "tensor must be a plain tensor": lambda c, t: c.all_reduce(t.as_subclass(Subclass)),
    "input must be a plain tensor": lambda c, t: c.all_gather(t.cfloat(), ones(2).cfloat().conj()),
    "residual must be a plain tensor": lambda c, t: c.all_reduce(t, residual=torch._neg_view(ones(6))),
    "residual has dtype torch.float16": lambda c, t: c.all_reduce(t, residual=t.half()),
    "norm must be a wl.Norm, not RMSNorm": lambda c, t: c.all_reduce(t, norm=torch.nn.RMSNorm(6)),
    "norm's weight has dtype torch.float16": lambda c, t: c.all_reduce(t, norm=rms(t.half())),
    "src must be a whole number, not float": lambda c, t: c.broadcast(t, 1.0),
    "src must be a whole number, not bool": lambda c, t: c.broadcast(t, True),
    "input_split_sizes must be a list of whole numbers, not Tensor": lambda c, t: c.all_to_all(t, ones(6), None, t),
    "output_split_sizes[1] must be a whole number": lambda c, t: c.all_to_all(t, ones(6), [2, 2.0, 2]),
    "timeout must be a number of seconds or a timedelta, not NoneType": lambda c, t: wl.Communicator(timeout=None),
    "workspace_bytes must be a whole number, not str": lambda c, t: wl.Communicator(workspace_bytes="64M"),
    "group must be a process group that this rank is in, not 'gloo'": lambda c, t: wl.Communicator("gloo"),
    "n must be a whole number": lambda c, t: wl.local_ranks(2.0),
}
VALUE_ERRORS = {
    "op is 'mean', but must be one of sum, avg, max, min": lambda c, t: c.all_reduce(t, "mean"),
    "op is <RedOpType.PRODUCT": lambda c, t: c.reduce_scatter(ones(2), t, dist.ReduceOp.PRODUCT),
    "algorithm is 'tree', but must be one of auto, one_shot": lambda c, t: c.all_reduce(t, algorithm="tree"),
    "overflow is None, but must be one of inf": lambda c, t: c.all_reduce(t, overflow=None),
    "overflow is 'scale', but op='max' cannot overflow": lambda c, t: c.all_reduce(t, "max", overflow="scale"),
    "tensor is on meta, but the communicator is on cpu": lambda c, t: c.all_reduce(t.to("meta")),
    "input is on meta, but output is on cpu": lambda c, t: c.all_gather(t, ones(2, device="meta")),
    "tensor has elements that share memory": lambda c, t: c.all_reduce(t.expand(2, 6)),
    "tensor has more than 6 axes that cannot be merged": lambda c, t: c.all_reduce(_unmergeable()),
    "tensor is a leaf tensor that requires grad": lambda c, t: c.all_reduce(ones(6, requires_grad=True)[1:]),
    "residual has shape [1, 6], but must be [6]": lambda c, t: c.all_reduce(t, residual=ones(1, 6)),
    "residual shares memory with tensor": lambda c, t: c.all_reduce(t[:4], residual=t[2:]),
    "tensor must have at least one dimension, for norm": lambda c, t: c.all_reduce(t[0], norm=rms(None)),
    "norm's weight has shape [5], but must be [6] (the tensor's": lambda c, t: c.all_reduce(t, norm=rms(ones(5))),
    "norm's weight is on meta, but tensor is on cpu": lambda c, t: c.all_reduce(t, norm=rms(t.to("meta"))),
    "norm's bias shares memory with tensor": lambda c, t: c.all_reduce(t, norm=wl.Norm.layer(None, t, 1e-5)),
    "input has 6 elements, but must have 3 times output's 3": lambda c, t: c.reduce_scatter(ones(3), t),
    "output has 6 elements, but must have 3 times input's 1": lambda c, t: c.all_gather(t, ones(1)),
    "input shares memory with output, but is not exactly this rank's part": lambda c, t: c.all_gather(t, t[1:3]),
    "output shares memory with input, but is not": lambda c, t: c.reduce_scatter(t[::3], t),
    "input shares memory with output": lambda c, t: c.all_to_all(t, t),
    "output must have at least one dimension": lambda c, t: c.all_to_all(t[0], ones(6)),
    "input has 4 rows, which 3 ranks cannot share equally": lambda c, t: c.all_to_all(t, ones(4)),
    "output_split_sizes has 2 entries, but there are 3 ranks": lambda c, t: c.all_to_all(t, ones(6), [3, 3]),
    "output_split_sizes[0] is -1, but must be from 0 to 6": lambda c, t: c.all_to_all(t, ones(6), [-1, 6, 1]),
    "input_split_sizes adds up to 3, but input has 6 rows": lambda c, t: c.all_to_all(t, ones(6), None, [1, 1, 1]),
    "src is 3, but must be from 0 to 2": lambda c, t: c.broadcast(t, 3),
    "timeout is 0, but must be above 0": lambda c, t: wl.Communicator(timeout=0),
    "timeout is nan": lambda c, t: wl.Communicator(timeout=math.nan),
    "timeout is inf": lambda c, t: wl.local_ranks(2, timeout=math.inf),
    "timeout is -1.0": lambda c, t: wl.Communicator(timeout=timedelta(seconds=-1)),
    "workspace_bytes is 64, but must be from 1048576 to 4294967296": lambda c, t: wl.Communicator(workspace_bytes=64),
    "device must be the CPU or one of this machine's": lambda c, t: wl.Communicator(device="cuda:99"),
    "n is 9, but must be from 2 to 8": lambda c, t: wl.local_ranks(9),
    "sms is 0, but must be at least 1": lambda c, t: wl.local_ranks(2, sms=0),
}


def _refused():
    comm, tensor = wl.Communicator(device="cpu", timeout=20), ones(6)
    for kind, calls in ((TypeError, TYPE_ERRORS), (ValueError, VALUE_ERRORS)):
        for message, call in calls.items() if comm.rank == 0 else ():  # alone, so any that was sent would be noticed
            with pytest.raises(kind, match=f"^{re.escape(message)}"):
                call(comm, tensor)
    comm.all_reduce(tensor, dist.ReduceOp.SUM)
    return tensor.tolist()


def test_each_message(gloo):
    assert gloo.run(_refused) == [[3] * 6] * 3


def test_no_default_group():
    with pytest.raises(ValueError, match="has no default group: start the ranks with torchrun"):
        wl.Communicator()


def test_a_row_too_long_to_count():
    with pytest.raises(ValueError, match="tensor has 2147483648 columns, above the limit"):
        checks.norm_width(rms(None), torch.empty(2**31, device="meta"))


def _cpu_tensors_with_no_cpu_backend():
    comm, tensor = wl.Communicator(device="cpu"), ones(6)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError, match="the group has no backend for it"):
        patch.setattr(dist.ProcessGroup, "_device_types", [torch.device("cuda")])
        comm.all_reduce(tensor)
    comm.all_reduce(tensor)
    assert (tensor == 3).all()


def test_a_cpu_tensor_for_an_nccl_group_is_not_taken_for_a_lost_rank(gloo):
    gloo.run(_cpu_tensors_with_no_cpu_backend)


def _closed():
    with wl.Communicator(device="cpu") as comm:
        kept = comm.empty(6).fill_(1)
    comm.close()
    for call in (comm.check, comm.barrier, lambda: comm.empty(1), lambda: comm.all_reduce(kept)):
        with pytest.raises(RuntimeError, match="the communicator is closed"):
            call()
    assert (kept == 1).all()


def test_a_closed_communicator(gloo):
    gloo.run(_closed)


@pytest.mark.gpu
def test_what_local_ranks_refuse(local):
    comm, tensor = local(2)[0], ones(8, device="cuda")
    with pytest.raises(ValueError, match="algorithm is 'nvls', which cannot run here: ranks on one GPU have no"):
        comm.all_reduce(tensor, algorithm="nvls")
    with pytest.raises(ValueError, match="tensor is on cpu, but the communicator is on cuda"):
        comm.all_reduce(ones(8))
    comm._no_nvls = None
    with pytest.raises(ValueError, match="it takes only op='sum', unscaled"):
        comm.all_reduce(tensor, "max", algorithm="nvls")
