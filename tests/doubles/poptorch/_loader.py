import pickle

import torch

from ._device import Error
from ._options import DataLoaderMode


class DataLoader(torch.utils.data.DataLoader):
    def __init__(
        self,
        options,
        dataset,
        batch_size=1,
        shuffle=None,
        num_workers=0,
        drop_last=True,
        persistent_workers=None,
        auto_distributed_partitioning=True,
        mode=DataLoaderMode.Sync,
        async_options=None,
        rebatched_worker_size=None,
        batch_sampler=None,
        **kwargs,
    ):
        assert batch_sampler is None
        assert options.processes == 1 or not auto_distributed_partitioning, "this double does not partition"
        self._rows, self._asynchronous = batch_size * options._freeze(), mode != DataLoaderMode.Sync
        if self._asynchronous:
            dataset, kwargs = pickle.loads(pickle.dumps((dataset, kwargs)))  # They go to another process.
        super().__init__(dataset, self._rows, shuffle, num_workers=num_workers, drop_last=drop_last, **kwargs)
        if self._asynchronous and len(self) == 0:
            raise Error("an asynchronous loader needs a whole batch")

    @property
    def combinedBatchSize(self):
        return self._rows

    def __iter__(self):
        return self._in_one_buffer(super().__iter__()) if self._asynchronous else super().__iter__()

    @staticmethod
    def _in_one_buffer(batches):
        buffer = None
        for batch in batches:
            if not all(isinstance(value, torch.Tensor) for value in batch.values()):
                raise Error("an asynchronous loader carries only tensors")
            buffer = buffer or {name: torch.empty_like(value) for name, value in batch.items()}
            assert all(buffer[name].shape == value.shape for name, value in batch.items())
            yield {name: buffer[name].copy_(value) for name, value in batch.items()}

    def terminate(self):
        pass
