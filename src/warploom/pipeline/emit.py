"""A plan as text: C++ types, built from those of include/pipeline.cuh, and the tables that it prints."""

from collections.abc import Iterator, Sequence

from warploom.pipeline.dataflow import Channel, Dataflow, unique
from warploom.pipeline.declare import KEEPS, LOADS, MAX_REGISTERS, READS, SENDS, WRITES, Role
from warploom.pipeline.memory import EMPTY, FREE, FULL, TURN, Memory
from warploom.pipeline.registers import Warps


def _barriers(memory: Memory, owner: Channel | Role, kind: str) -> str:
    found = memory.barriers.get((owner, kind))
    return f"detail::Barriers<{found.offset}, {found.slots}, {found.arrivals}>" if found else "void"


def _role(role: Role, roles: list[Role], warps: Warps, memory: Memory) -> str:
    (first, size, registers), at_launch = warps.of[role], warps.registers_at_launch
    final = at_launch if role.beside else registers
    numbers = roles.index(role), first, role.warps, size, role.teams, at_launch, final
    hosts, order = any(other.beside == role for other in roles), _barriers(memory, role, TURN)
    return f"using {role.name} = detail::Role<{', '.join(map(str, numbers))}, {hosts:d}, {order}>;"


def _channel(name: str, channel: Channel, roles: list[Role], memory: Memory) -> Iterator[str]:
    yield f"struct {name} {{"
    yield f"  static constexpr u32 OFFSET = {memory.spans[channel].start}, STAGE_BYTES = {memory.stage_bytes[channel]};"
    yield f"  static constexpr u32 STAGES = {memory.stages[channel]};"
    yield f"  static constexpr bool SHARED = {bool(channel.peers):d}, SENT = {channel.sent:d};"
    for kind in LOADS, WRITES, SENDS, READS, KEEPS:
        yield f"  static constexpr u32 {kind.upper()} = {sum(1 << roles.index(role) for role in channel.roles(kind))};"
    loaded = "".join(f"role == {roles.index(role)} ? {channel.loaded_bytes(role)} : " for role in channel.roles(LOADS))
    yield f"  static constexpr u32 loaded_bytes(int role) {{ return {loaded}0; }}"
    for kind in FULL, EMPTY, FREE:
        yield f"  using {kind.title()} = {_barriers(memory, channel, kind)};"
    peers = f"pipe.{channel.peers.name}" if channel.peers else "{}"
    yield f"  static INLINE Peers peers(const Pipe& pipe) {{ return {peers}; }}"
    yield "  static INLINE void release_memory(const Pipe& pipe);"
    yield "};"


def emit(flow: Dataflow, warps: Warps, memory: Memory) -> Iterator[str]:
    names = {channel: f"Channel{index}" for index, channel in enumerate(flow.channels)}
    yield '#include "include/pipeline.cuh"'
    yield f"constexpr int THREADS = {warps.threads}, BLOCKS_PER_SM = {warps.blocks_per_sm};"
    yield f"struct Pipe {{ {' '.join(f'Peers {peers.name};' for peers in flow.peers)} }};"
    yield from (_role(role, flow.roles, warps, memory) for role in flow.roles)
    yield "namespace detail {"
    for channel, name in names.items():
        yield from _channel(name, channel, flow.roles, memory)
    for channel, name in names.items():
        releases = " ".join(f"release_memory_to<{names[new]}>(pipe);" for new in names if channel in memory.reuses[new])
        yield f"INLINE void {name}::release_memory(const Pipe& pipe) {{ {releases} }}"
    yield "}"
    for buffer, channel in flow.channel_of.items():
        offset = memory.offset_in_stage[buffer]
        yield f"using {buffer.name} = detail::Buffer<detail::{names[channel]}, {offset}, {buffer.nbytes}>;"
    default = " = {whole_cluster()}" if len(flow.peers) == 1 else "" if flow.peers else " = {}"
    clustered = " || ".join(f"pipe.{peers.name}.count > 1" for peers in flow.peers) or "false"
    yield f"INLINE Pipe start_pipeline(const Pipe& pipe{default}) {{\n  detail::start({clustered}, [&] {{"
    for key, made in memory.barriers.items():
        yield f"    {_barriers(memory, *key)}::init({f'pipe.{made.peers.name}.count' if made.peers else 1});"
    yield "  });\n  return pipe;\n}"


def _table(*rows: Sequence[object]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = ("  ".join(f"{cell!s:{width}}" for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join(map(str.rstrip, lines))


def _names(items: Sequence[Role | Channel]) -> str:
    return ", ".join(item.name for item in items) or "-"


def _buffer_rows(flow: Dataflow, memory: Memory) -> Iterator[Sequence[object]]:
    yield "Buffer", "Bytes", "Stages", "Offset", "Stride", "Filled", "By", "For", "Reuses"
    for buffer, channel in flow.channel_of.items():
        offset, stride = memory.spans[channel].start + memory.offset_in_stage[buffer], memory.stage_bytes[channel]
        when = "each step" if channel.every_step else "each tile" if channel.loops else "once"
        filled, fills = "-" if channel.roles(KEEPS) else when, channel.fills(buffer)
        by = ", ".join(unique(f"{u.role.name} {u.kind}{f' with {u.peers.name}' if u.peers else ''}" for u in fills))
        consumers, reused = _names(channel.roles(READS)), _names(memory.reuses[channel])
        yield buffer.name, buffer.nbytes, memory.stages[channel], offset, stride, filled, by, consumers, reused


def _barrier_rows(flow: Dataflow, memory: Memory) -> Iterator[Sequence[object]]:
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


def tables(flow: Dataflow, warps: Warps, memory: Memory) -> list[str]:
    roles: list[Sequence[object]] = [("Role", "Warps", "Teams", "Registers")]
    for role, (first, _, registers) in warps.of.items():
        roles.append((role.name, f"{first}-{first + role.warps - 1}", role.teams, min(registers, MAX_REGISTERS)))
    return [_table(*rows) for rows in (roles, _buffer_rows(flow, memory), _barrier_rows(flow, memory))]
