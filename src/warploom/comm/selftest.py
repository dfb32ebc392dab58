"""The real kernels on known data, before any caller's. Peer traffic can be broken in ways that no query shows."""

import torch

from warploom.comm.call import REDUCIBLE, Call, Operands
from warploom.comm.kernels.plan import CommContext
from warploom.comm.transport import Transport

SECONDS = 10.0
_ELEMENTS = 40_003  # several blocks, and a ragged end
_PERIOD = 29  # eight such values add up exactly in bf16


def self_test(context: CommContext, memory: torch.Tensor, algorithms: tuple[str, ...]) -> None:
    """Raises RuntimeError. A wrong sum does not stop it early, since the peers would wait for the remaining calls."""
    transport = Transport(context._replace(seconds=SECONDS), memory)
    trials = [(algorithm, dtype) for algorithm in algorithms for dtype in REDUCIBLE]
    places, ranks = torch.arange(_ELEMENTS, device="cpu"), torch.arange(context.workspace.ranks, device="cpu")
    data = [(places * (ranks[:, None] + 1) + trial) % _PERIOD for trial in range(len(trials))]
    tensors = [each[context.rank].to(dtype).to(memory.device) for each, (_, dtype) in zip(data, trials, strict=True)]
    for tensor, (algorithm, dtype) in zip(tensors, trials, strict=True):
        transport.run(Call("all_reduce", dtype, algorithm=algorithm), tensor.nbytes, Operands(tensor))
    sums = [tensor.cpu() for tensor in tensors]
    transport.check()
    for total, each, (algorithm, dtype) in zip(sums, data, trials, strict=True):
        if wrong := int((total != each.sum(0)).sum()):
            raise RuntimeError(f"{algorithm} got {wrong} of {_ELEMENTS} sums wrong in {dtype}")
