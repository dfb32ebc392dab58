"""One layer of wl.LSTM. Each step is judged from the h that the step before it really gave, so no error compounds."""

import torch
from fuzz_bounds import Ball, product
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import warploom as wl


def _module(case, inputs, hidden):
    options = {name: case.chance(name) for name in ("bias", "bidirectional", "batch_first")}
    module = wl.LSTM.from_torch(torch.nn.LSTM(inputs, hidden, device="meta", dtype=case.dtype, **options))
    for name, weight in list(module.named_parameters()):
        values = (case.normal(*weight.shape) * weight.shape[-1] ** -0.5 * 2).to(case.dtype)
        setattr(module, name, torch.nn.Parameter(case.shared(name, values, ("dense",)), requires_grad=False))
    return module


def _direction(case, module, suffix, x, y, h, c, live):
    """Every h, and the last h and c. x and y are [steps, calls, batch, size], and `live` says which steps exist."""
    order, fed = range(len(x))[:: -1 if suffix else 1], [None] * len(x)
    for step in order:
        fed[step], h = h, torch.where(live[step], y[step], h)

    def share(kind, rows):
        gates = product(rows, getattr(module, f"weight_{kind}_l0{suffix}"), case.dtype, rows.shape[-1])
        return gates + getattr(module, f"bias_{kind}_l0{suffix}") if module.bias else gates

    gates = (share("ih", x).rounded(case.dtype) + share("hh", torch.stack(fed))).map(
        lambda part: part.unflatten(-1, (4, -1))
    )
    opened = gates.sigmoid()
    gained = (opened[..., 0, :] * gates[..., 2, :].tanh()).zero_unless(live)
    kept = opened[..., 1, :].zero_unless(live) + (~live).double()
    cells, c = Ball.of(torch.zeros_like(y)), Ball.of(c)
    for step in order:
        c = kept[step] * c + gained[step]
        cells.value[step], cells.radius[step] = c.value, c.radius
    return (opened[..., 3, :] * cells.tanh()).zero_unless(live), h, c


def lstm(case):
    steps, inputs = case.size("steps", 2, 4 if case.large else 10), case.size("inputs", 4, 100, 8)
    batch = case.size("batch", *(200, 600) if case.large else (1, 40))
    hidden = case.note(
        "hidden",
        case.option("depth", *(288, 1056) if case.large else (32, 64, 160))
        - case.random.randrange(4) * 8
        - case.option("short", 0, 0, 3),
    )
    module, packed = _module(case, inputs, hidden), case.chance("packed", 0.4)
    directions, calls = 1 + module.bidirectional, case.calls
    lengths = [steps, *(case.random.randint(1, steps) if packed else steps for _ in range(batch - 1))]
    case.random.shuffle(lengths)
    live = (torch.arange(steps)[:, None] < torch.tensor(lengths)).to(case.device, non_blocking=True)[:, None, :, None]
    state = (
        [case.fresh(name, directions, batch, hidden, huge=16) for name in ("h_0", "c_0")]
        if case.chance("state")
        else None
    )
    x = case.fresh("x", steps, batch, inputs, huge=64)
    if packed:
        rows = pack_padded_sequence(torch.arange(steps * batch).view(steps, batch), lengths, enforce_sorted=False).to(
            case.device
        )
        given = [PackedSequence(data, *rows[1:]) for data in case.place("data", x.flatten(1, 2)[:, rows.data])]
    else:
        given = x.transpose(1, 2) if module.batch_first else x
    ys, states = zip(*case.run("lstm", lambda i: module(given[i], state and (state[0][i], state[1][i]))), strict=True)

    if packed:
        y = x.new_zeros(calls, steps * batch, directions * hidden).index_copy(
            1, rows.data, torch.stack([y.data for y in ys])
        )
        y = y.unflatten(1, (steps, batch))
    else:
        y = torch.stack(ys).transpose(1, 2) if module.batch_first else torch.stack(ys)
    first, last = (
        state or x.new_zeros(2, calls, directions, batch, hidden),
        [torch.stack(part) for part in zip(*states, strict=True)],
    )
    for index, own in enumerate(y.transpose(0, 1).split(hidden, -1)):
        every, h, c = _direction(
            case, module, "_reverse" * index, x.transpose(0, 1), own, *(part[:, index] for part in first), live
        )
        case.expect(f"y of direction {index}", own, every)
        case.expect(f"h_n[{index}]", last[0][:, index], h)
        case.expect(f"c_n[{index}]", last[1][:, index], c)
