"""What a kernel sees, in Python: its arguments decoded by its own C++ declarations, and its Schedule's walk."""

import json
import re
import struct
from types import SimpleNamespace

SCALARS = {"int": "i", "i64": "q", "float": "f"}
MAP_BYTES = 128


def config(kernel):
    """Its Config's policies, each with its `name` and its named options."""

    def policy(name, text):
        options = re.findall(r"/\*(\w+)=\*/(true|false|\d+)", text)
        return SimpleNamespace(name=name, **{option: json.loads(value) for option, value in options})

    members = re.findall(r"using (\w+) = (\w+)<(.*)>;", kernel.source.partition("struct Config {")[2])
    return SimpleNamespace(**{role: policy(name, text) for role, name, text in members})


def arguments(launch):
    """Laid out by C's rules. A pointer, number or tensor map comes back as the blank that a call would fill."""
    bodies = dict(re.findall(r"^struct (\w+) \{\n(.*?)^\};", launch.kernel.source, re.MULTILINE | re.DOTALL))
    members = {kind: re.findall(r"^  (\S+) (\w+)((?:\[\d+\])*);", body, re.MULTILINE) for kind, body in bodies.items()}
    data, blanks, position = launch.arguments.data, dict(launch.arguments.blanks), 0

    def alignment(kind):
        if kind in members:
            return max(alignment(member[0]) for member in members[kind])
        return MAP_BYTES if kind == "TensorMap" else struct.calcsize(SCALARS.get(kind, "P"))

    def read(kind, lengths=()):
        nonlocal position
        if lengths:
            return [read(kind, lengths[1:]) for _ in range(int(lengths[0]))]
        size = alignment(kind)
        position += -position % size
        if kind in members:
            fields = {name: read(inner, re.findall(r"\d+", sizes)) for inner, name, sizes in members[kind]}
            position += -position % size
            return SimpleNamespace(**fields)
        position += size
        if kind in ("int", "i64"):
            return struct.unpack_from(SCALARS[kind], data, position - size)[0]
        if kind.endswith("*") and position - size not in blanks:
            return SimpleNamespace(slot=None, offset=struct.unpack_from("Q", data, position - size)[0])
        return blanks.pop(position - size)

    result = read("Arguments")
    assert position == len(data)
    assert not blanks
    return result


def quotient(n, divisor):
    assert 0 <= n < 2**31
    return n * (divisor.multiplier % 2**32) >> divisor.shift


def remainder(n, divisor):
    return n - quotient(n, divisor) * divisor.value


class Block:
    def __init__(self, a, c, index, grid):
        self.a, self.c, s = a, c, a.grid
        self.split, place = remainder(quotient(index, s.sharers), s.splits), remainder(index, s.sharers)
        self.row_rank, self.column_rank = remainder(place, s.cluster_rows), quotient(place, s.cluster_rows)
        first, stride = (quotient(quotient(n, s.sharers), s.splits) for n in (index, grid))
        self.first, self.stride, self.units = first, stride, range(first, s.units, stride)
        self.k_tiles = range(*(quotient(s.k_tiles * n, s.splits) for n in (self.split, self.split + 1)))
        first_sharer = self.split * s.sharers.value
        self.b_receivers = s.column_pattern << first_sharer + place - self.row_rank
        self.a_receivers = s.row_pattern << first_sharer + self.row_rank

    def locate(self, unit, zigzag=False):
        """The tile's first row, its segment, and its first column within that."""
        s, segments = self.a.grid, self.a.segments
        band, inside = quotient(unit, s.band_units), remainder(unit, s.band_units)
        height = s.heights[band == s.whole_bands]
        row = (band * s.heights[0].value + remainder(inside, height)) * s.cluster_rows.value + self.row_rank
        across = quotient(inside, height)
        if zigzag and (quotient(s.units - 1, s.band_units) - band) % 2:
            across = quotient(s.band_units.value, s.heights[0]) - 1 - across
        column = across * s.cluster_columns.value + self.column_rank
        segment = sum(column >= later.first_tile for later in segments[1:])
        return row * self.c.Tile.M, segment, (column - segments[segment].first_tile) * self.c.Tile.N

    def sparse_tiles(self, runs):
        """For each unit: its first row, its segment, its first column, and which stored tiles it takes."""
        s = self.a.grid
        for unit in self.units:
            turn = unit // self.stride
            mirrored = turn % 2 and (turn + 1) * self.stride <= s.units
            row, segment, column = self.locate(unit + self.stride - 1 - 2 * self.first if mirrored else unit, True)
            first_column, first, count, _ = runs[segment][column // self.c.Tile.N]
            ends = (first + quotient(count * n, s.splits) for n in (self.split, self.split + 1))
            yield row, segment, first_column, range(*ends)

    def grouped_tiles(self, table):
        """For each unit: its entry of the table, which holds (place in band, band's height) last, and its column."""
        s = self.a.grid
        for unit in range(self.first, len(table) * s.units, self.stride):
            band = quotient(unit, s.band_units)
            place, height = table[band][-1]
            across, down = divmod(unit - (band - place) * s.units, height)
            down = (down + across) % height
            column = across * s.cluster_columns.value + self.column_rank
            yield table[(band - place + down) * s.cluster_rows.value + self.row_rank], column * self.c.Tile.N
