"""Protocols for the checker's tests: a multistage buffer with its usual mistakes, a full-size GEMM, and random ones."""

import random
from dataclasses import replace

from warploom.pipeline.protocol import Protocol


def multistage(
    *, slots=2, steps=5, made=None, first_parity=1, swapped=(), lag=0, early=False, readers=1, blocks=1, drain=True
):
    """A producer that multicasts its share of each tile, and consumers that multiply. `swapped` names the sides that
    wait on the wrong barrier."""
    p = Protocol("multistage", blocks, bounds=f"{steps} steps")
    everyone = range(blocks)
    full, empty = p.barrier("full", 1, made or slots), p.barrier("empty", readers * blocks, made or slots)
    shares = [p.buffer(f"tile{block or ''}", slots) for block in everyone]
    for block in everyone:
        producer = p.role("Producer", block)
        for k in range(steps + slots * (drain and blocks > 1)):
            awaited = full if "producer" in swapped else empty
            producer.wait(awaited[k % slots], k // slots % 2 ^ first_parity, site="drain" * (k >= steps))
            if k < steps:
                producer.expect(full[k % slots], 1024 * blocks)
                producer.copy(shares[block][k % slots], full[k % slots], 1024, step=k, blocks=everyone)
        for reader in range(readers):
            consumer = p.role(f"Consumer {reader}" if readers > 1 else "Consumer", block, group="Consumer")
            for k in range(steps + lag):
                if k < steps:
                    consumer.wait((empty if "consumer" in swapped else full)[k % slots], k // slots % 2)
                    consumer.mma(*(share[k % slots] for share in shares), step=k)
                consumer.mma_wait(lag + early if k < steps - early else 0)
                for peer in everyone if k >= lag else ():
                    consumer.arrive(empty[(k - lag) % slots], block=peer)
    return p


def ping_pong(*, slots=4, tiles=(9, 0, 3, 9, 1), warps=4, blocks=2, turns=True):
    """Two teams that take tiles of varying depth in turn."""
    p = Protocol("ping-pong", blocks)
    everyone = range(blocks)
    full, empty = p.barrier("full", 1, slots), p.barrier("empty", warps * blocks, slots)
    turn = p.barrier("turn", warps, 2)
    shares = [p.buffer(f"share{block}", slots) for block in everyone]
    for block in everyone:
        loader = p.role("Loader", block)
        for k in range(sum(tiles) + slots):
            loader.wait(empty[k % slots], k // slots % 2 ^ 1)
            if k < sum(tiles):
                loader.expect(full[k % slots], 512 * blocks)
                loader.copy(shares[block][k % slots], full[k % slots], 512, step=k, blocks=everyone)
        for warp in range(2 * warps):
            math, team = p.role(f"Math warp {warp}", block, group="Math"), warp // warps
            for tile in range(team, len(tiles), 2):
                if turns:
                    math.wait(turn[team], (tile // 2 + (team == 0)) % 2)
                for k in range(sum(tiles[:tile]), sum(tiles[: tile + 1])):
                    math.wait(full[k % slots], k // slots % 2)
                    math.mma(*(share[k % slots] for share in shares), step=k)
                    math.mma_wait(0)
                    for peer in everyone:
                        math.arrive(empty[k % slots], block=peer)
                if turns:
                    math.arrive(turn[1 - team])
    return p


def grown(rng: random.Random):
    """Grows a protocol along one schedule that works, so that its faults, if any, hide in the other schedules."""
    p = Protocol("grown", rng.choice((1, 1, 2)))
    barriers = [p.barrier(f"b{i}", rng.choice((1, 1, 2))) for i in range(rng.randint(1, 3))]
    buffers = [p.buffer(f"t{i}", rng.randint(1, 2)) for i in range(2)]
    if rng.random() < 0.3:
        p.overlap(*buffers)
    roles = [p.role(f"r{i}", i % p.blocks) for i in range(rng.randint(2, 3))]
    phases, holds = {}, {}
    for step in range(rng.randint(1, 5)):
        role, barrier, slot = rng.choice(roles), rng.choice(barriers), rng.choice(list(rng.choice(buffers)))
        block = role.block if rng.random() < 0.7 else rng.randrange(p.blocks)
        locals_ = [each for each in roles if each.block == block]
        arrivals = barrier.arrivals
        match rng.choice(("write", "copy", "copy", "read", "read", "mma", "signal")):
            case "write":
                role.write(slot, step=step, block=block)
                holds[slot, block] = step
            case "copy":
                nbytes = rng.choice((16, 16, 16, 600_000))
                for part in buffers[: rng.randint(1, 2)]:
                    if arrivals:
                        role.copy(part[0], barrier[0], nbytes, step=step, blocks=[block])
                        rng.choice(locals_).expect(barrier[0], nbytes)
                        holds[part[0], block], arrivals = step, arrivals - 1
            case "read" if holds:
                (slot, where), wanted = rng.choice(list(holds.items()))
                role.read(slot, step=wanted, block=where)
            case "mma" if (slot, role.block) in holds:
                role.mma(slot, step=holds[slot, role.block])
                role.mma_wait(rng.choice((0, 0, 1)))
        for _ in range(arrivals):
            (role if rng.random() < 0.8 else rng.choice(roles)).arrive(barrier[0], block=block)
        phase = phases[barrier, block] = phases.get((barrier, block), -1) + 1
        for waiter in locals_:
            if rng.random() < 0.8:
                waiter.wait(barrier[0], phase % 2)
    for role in roles:
        if rng.random() < 0.9 and any(action.kind == "mma" for action in role.actions):
            role.mma_wait(0)
    return p


def small_multistage(rng: random.Random):
    if rng.random() < 0.2:
        tiles = [rng.randint(0, 2) for _ in range(3)]
        return ping_pong(slots=rng.randint(1, 2), tiles=tiles, warps=1, blocks=1, turns=rng.random() < 0.7)
    blocks = rng.choice((1, 1, 1, 2))
    slots, readers = rng.randint(1, 2), rng.randint(1, 3 - blocks)
    steps = rng.randint(0, 5 if blocks == 1 else 2)
    return multistage(slots=slots, steps=steps, lag=rng.randrange(slots), readers=readers, blocks=blocks)


def damage(rng: random.Random, protocol):
    """Drops, repeats, moves or alters one action, at one execution only."""
    actions = rng.choice(protocol.roles).actions
    if not actions:
        return
    action = actions.pop(at := rng.randrange(len(actions)))
    match rng.choice(("drop", "repeat", "move", "move", "alter")):
        case "repeat":
            actions[at:at] = [action, action]
        case "move":
            actions.insert(max(at + rng.randint(-3, 3), 0), action)
        case "alter":
            actions.insert(at, replace(action, value=action.value ^ 1 if action.kind == "wait" else action.value + 1))
