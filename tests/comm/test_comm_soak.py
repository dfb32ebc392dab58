"""Long runs of unlike calls, back to back, with changing data and a rank that is late at random."""

import random

import pytest
import torch

pytestmark = pytest.mark.gpu
RUN, RUNS, GRAPHS = 10, 10, 5  # calls back to back; such runs in a graph; graphs
ARENA, PERIOD = 1 << 20, 13  # elements; values, with a salt under 16, add up exactly in every dtype
KINDS = ("auto", "one_shot", "two_shot", "ring", "nvls", "scatter and gather", "scaled")


class Rank:
    def __init__(self, comm, dtype, peer):
        places = torch.arange(ARENA, device="cuda")
        patterns = [(places * (rank + 1) // 3 % PERIOD).to(dtype) for rank in range(comm.size)]
        self.comm, self.pattern, self.total = comm, patterns[comm.rank], sum(patterns)
        self.arena = comm.empty(ARENA, dtype=dtype) if peer else torch.empty_like(self.pattern)
        self.salt, self.wrong = self.pattern.new_zeros(()), places.new_zeros(())

    def run(self, calls, delay):
        """Each call takes the next stretch of the arena."""
        self.salt.add_(1).remainder_(16)
        torch.add(self.pattern, self.salt, out=self.arena)
        start = 0
        for at, (kind, count) in enumerate(calls):
            if delay and at == delay[0]:
                torch.cuda._sleep(delay[1])
            self.call(kind, self.arena[start : start + count])
            start += count
        self.wrong += (self.arena[:start] != self.total[:start] + self.salt * self.comm.size).sum()

    def call(self, kind, tensor):
        comm = self.comm
        if kind == "scatter and gather":
            part = tensor.view(comm.size, -1)[comm.rank]
            comm.reduce_scatter(part, tensor)
            comm.all_gather(tensor, part)
        elif kind == "scaled":
            comm.all_reduce(tensor, overflow="scale")
        else:
            comm.all_reduce(tensor, algorithm=kind)


def draw(rng, ranks):
    kind, count = rng.choice(KINDS), int((ARENA // RUN - 64) ** rng.random())
    grain = ranks * 8 if kind == "scatter and gather" else rng.choice([1, 8, 8, 8])
    return kind, -(-count // grain) * grain


def soak(comms, calls, epoch, seed):
    rng, transport = random.Random(seed), comms[0]._transport
    for memory in transport.memory:
        transport.context.workspace.prepare(memory, epoch)
    dtypes = [torch.bfloat16, torch.float16, torch.float32]
    sets = [[Rank(comm, dtypes[at % 3], at < 2 or rng.random() < 0.5) for comm in comms] for at in range(GRAPHS)]
    graphs = [[torch.cuda.CUDAGraph() for _ in comms] for _ in sets]
    for ranks, row in zip(sets, graphs, strict=True):
        runs = [[draw(rng, len(comms)) for _ in range(RUN)] for _ in range(RUNS)]
        delays = [{rng.randrange(len(comms)): (rng.randrange(RUN), rng.randrange(100_000))} for _ in runs]
        for rank, graph in zip(ranks, row, strict=True):
            with torch.cuda.graph(graph, stream=rank.comm.stream):
                for each, delay in zip(runs, delays, strict=True):
                    rank.run(each, delay.get(rank.comm.rank))
    for _ in range(calls // (RUN * RUNS)):
        row, late = rng.choice(graphs), rng.choice(comms)
        for comm in rng.sample(comms, len(comms)):
            with torch.cuda.stream(comm.stream):
                if comm is late:
                    torch.cuda._sleep(rng.randrange(200_000))
                row[comm.rank].replay()
    torch.cuda.synchronize()
    for comm in comms:
        comm.check()
    assert [int(rank.wrong) for ranks in sets for rank in ranks] == [0] * GRAPHS * len(comms)
    assert all(ranks[0].arena.any() for ranks in sets)


@pytest.mark.parametrize("epoch", [2**31 - 1000, 2**32 - 1000])
@pytest.mark.parametrize(("count", "sms", "calls"), [(8, None, 50_000), (3, None, 10_000), (4, 16, 10_000)])
def test_soak(local, count, sms, calls, epoch):
    soak(local(count, sms, nvls=True), calls, epoch, seed=epoch + count)
