"""Where a network's weights are among a run's processes."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator

from freezeframe.backends.distributed import DistributedContext
from freezeframe.models.dual_encoder import DualEncoder


class Weights:
    """Each process has them all. `ShardedWeights` is the other way."""

    def __init__(self, network: DualEncoder, distributed: DistributedContext) -> None:
        self.network = network
        self.distributed = distributed

    @contextmanager
    def whole_in_main(self, to_change: bool = False) -> Iterator[bool]:
        """Every process enters it. It gives true in the main one, whose network is then whole, to be read or saved.

        With `to_change`, the others get that one's weights at the end.
        """
        yield self.distributed.is_main
        if to_change:
            self.distributed.broadcast(self.network)
