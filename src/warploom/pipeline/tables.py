"""A plan as the tables that it prints."""

from collections.abc import Iterator, Sequence

from warploom.pipeline.dataflow import Channel, Dataflow, unique
from warploom.pipeline.declare import KEEPS, LOADS, READS, SENDS, WRITES, Role
from warploom.pipeline.memory import EMPTY, FULL, Memory


def table(*rows: Sequence[object]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = ("  ".join(f"{cell!s:{width}}" for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join(map(str.rstrip, lines))


def _names(items: Sequence[Role | Channel]) -> str:
    return ", ".join(item.name for item in items) or "-"


def buffer_rows(flow: Dataflow, memory: Memory) -> Iterator[Sequence[object]]:
    yield "Buffer", "Bytes", "Stages", "Offset", "Stride", "Filled", "By", "For", "Reuses"
    for buffer, channel in flow.channel_of.items():
        offset, stride = memory.spans[channel].start + memory.offset_in_stage[buffer], memory.stage_bytes[channel]
        when = "each step" if channel.every_step else "each tile" if channel.loops else "once"
        filled, fills = "-" if channel.roles(KEEPS) else when, channel.fills(buffer)
        by = ", ".join(unique(f"{u.role.name} {u.kind}{f' with {u.peers.name}' if u.peers else ''}" for u in fills))
        consumers, reused = _names(channel.roles(READS)), _names(memory.reuses[channel])
        yield buffer.name, buffer.nbytes, memory.stages[channel], offset, stride, filled, by, consumers, reused


def barrier_rows(flow: Dataflow, memory: Memory) -> Iterator[Sequence[object]]:
    yield "Barrier", "Slots", "Offset", "Arrivals", "Bytes", "Waited for by", "First parity"
    for (owner, kind), made in memory.barriers.items():
        nbytes: object = 0
        if not isinstance(owner, Channel):
            waiters, parity = [owner], f"1 for {'warpgroup' if owner.relay else 'team'} 0, else 0"
        elif kind == FULL:
            waiters, parity = owner.roles(READS), "0"
            nbytes = "as sent" if owner.sent else sum(map(owner.loaded_bytes, flow.roles))
        else:
            waiters, parity = owner.roles(LOADS, WRITES, SENDS, KEEPS), "1" if kind == EMPTY else "0"
        arrivals = f"{made.arrivals} x {made.peers.name}" if made.peers else made.arrivals
        yield made.name, made.slots, made.offset, arrivals, nbytes, _names(waiters), parity
