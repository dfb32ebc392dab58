"""The time of one barrier at each level, on a Hopper GPU: python benchmarks/barriers.py"""

import statistics

import torch

from warploom import pipeline as pl

SOURCE = """
void run(const Arguments& a) {
  __shared__ ClusterScratch scratch;
  MAKE_GROUP;
  ROLLED for (int round = 0; round < a.rounds; round++) group.arrive(), group.wait();
}
"""
THREADS, ROUNDS = 256, 2000


def microseconds(group: str, blocks: int, **options: int) -> float:
    """The difference between two loop lengths leaves out the launch. The median of nine."""
    parameters = {"anchor": torch.float32, "rounds": int}
    kernel = pl.Kernel("barriers", SOURCE.replace("MAKE_GROUP", group), parameters, threads=THREADS, **options)
    anchor = torch.empty(1, device="cuda")

    def difference() -> float:
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(3)]
        for mark, rounds in zip(marks, (ROUNDS, ROUNDS, 2 * ROUNDS), strict=True):
            kernel(blocks, anchor=anchor, rounds=rounds)
            mark.record()
        torch.cuda.synchronize()
        return (marks[1].elapsed_time(marks[2]) - marks[0].elapsed_time(marks[1])) * 1e3 / ROUNDS

    result = statistics.median(difference() for _ in range(9))
    kernel.check()
    return result


if __name__ == "__main__":
    sms = torch.cuda.get_device_properties().multi_processor_count
    print(f"{torch.cuda.get_device_name()}, blocks of {THREADS} threads")
    print(f"block: {microseconds('ThisBlock group(scratch)', 1):.3f} us")
    print(f"cluster of 8: {microseconds('ThisCluster group(scratch)', 8, cluster=8):.3f} us")
    print(f"grid of {sms}: {microseconds('ThisGrid group(scratch, a.grid)', sms, cooperative=True):.3f} us")
