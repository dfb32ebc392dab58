"""What a function uses besides its arguments. A graph holds its addresses, and is stale once it changes."""

from collections.abc import Iterable
from itertools import repeat
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

from warploom.integrations.graphed.search import Places, Search
from warploom.integrations.graphed.watch import has_memory
from warploom.runtime.settings import settings

_version, _contents = attrgetter("_version"), attrgetter("cell_contents")


class State(Places):
    """The places, and what they held when it was made."""

    def __init__(self, function: Any, read: Iterable[Tensor] = ()) -> None:
        super().__init__()
        Search(self, read).run(function)
        self.dense = list(filter(has_memory, self.tensors))
        # Kept, so that a stale graph still reads memory that is its own.
        self.storages = [tensor.untyped_storage() for tensor in self.dense]
        # A graph sees writes to the GPU, but not to a CPU scalar, nor to a weight of which a packed copy was made.
        self.versioned = [t for t in self.dense if (t.is_cpu or isinstance(t, nn.Parameter)) and not t.is_inference()]
        self.objects, self.numbers = self._objects(), self._numbers()

    def _objects(self) -> list[Any]:
        found = [*map(dict.get, self.holders, self.keys), *map(_contents, self.cells)]
        if self.owners:
            found += map(getattr, self.owners, self.names, repeat(None))
        for items in self.lists:
            found += items
        return found

    def _numbers(self) -> list[Any]:
        found = [*map(Tensor.data_ptr, self.dense), *map(_version, self.versioned), *map(len, self.sized)]
        for owner, name in self.vacancies:
            found.append(isinstance(getattr(owner, name, None), nn.Module | Tensor))
        return [found, settings.disable, torch._C._get_fp32_precision_getter("cuda", "matmul")]

    def holds(self) -> bool:
        try:
            objects, numbers = self._objects(), self._numbers()
        except ReferenceError:  # a weak proxy has died
            return False
        return len(objects) == len(self.objects) and all(map(is_, objects, self.objects)) and numbers == self.numbers
