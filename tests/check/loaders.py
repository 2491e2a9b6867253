"""Data sets that write while they load, marked as in faulty.py."""

import functools

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

_rng = np.random.default_rng(0)


def _samples(*shape):
    return _rng.normal(size=(12, *shape)).astype(np.float32)


class _Data(Dataset):
    def __init__(self, load, **kept):
        self.load = load
        vars(self).update(kept)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.load(self, index)


def _read(dataset, epochs=3, **options):
    shuffle = not isinstance(dataset, IterableDataset)
    loader = DataLoader(dataset, 3, shuffle, **options)
    for _ in range(epochs):
        for _batch in loader:
            torch.ones(1)


def a_view_is_masked():
    def load(self, index):
        clip, start = torch.from_numpy(self.clips[index]), int(torch.randint(12, ()))
        clip[:, start : start + 2] = 0  # fault: dataset_modified
        return clip

    _read(_Data(load, clips=_samples(2, 16)))


def numpy_adds_noise_in_the_first_epoch():
    def jitter(points):
        points += _rng.normal(size=points.shape)  # fault: dataset_modified
        return points.astype(np.float64)

    _read(_Data(lambda self, i: jitter(self.clouds[i]), clouds=list(_samples(5, 3))), epochs=1)


def boxes_in_records_are_rescaled():
    def load(self, index):
        boxes = self.records[index]["boxes"]
        boxes[:, 0] = boxes[:, 0] / 2  # fault: dataset_modified
        return boxes

    records = [{"name": "a", "boxes": torch.rand(2, 4)} for _ in range(12)]
    _read(Subset(_Data(load, records=records), [9, 2, 7, 4, 11, 0]))


def collate_masks_the_tokens():
    def collate(rows):
        for (tokens,) in rows:
            tokens[torch.randint(20, (2,))] = 99  # fault: dataset_modified
        return torch.stack([tokens for (tokens,) in rows])

    _read(TensorDataset(torch.randint(50, (12, 20))), collate_fn=collate)


def windows_of_one_series_are_centred():
    series = torch.randn(40)

    def load(_, index):
        window = series[index : index + 8]
        return window.sub_(window.mean())  # fault: dataset_modified

    _read(_Data(load))


def a_lazy_cache_is_augmented():
    @functools.cache
    def decode(index):
        return _rng.normal(size=6)

    def load(_, index):
        image = decode(index)
        image *= 1.1  # fault: dataset_modified
        return image

    _read(_Data(load))


def a_patch_is_erased_with_noise():
    def load(self, index):
        image = self.images[index]
        image[1:3, 1:3] = _rng.normal(size=(2, 2))  # fault: dataset_modified
        return image

    _read(_Data(load, images=_samples(4, 4)))


def an_augmented_sample_is_stored_back():
    def load(self, index):
        sample = self.rows[index] * 0.9
        self.rows[index] = sample  # fault: dataset_modified
        return sample

    _read(_Data(load, rows=_samples(4)))


def a_stream_scales_what_it_keeps():
    class Stream(IterableDataset):
        rows = _samples(4)

        def __iter__(self):
            for row in self.rows:
                row /= 2  # fault: dataset_modified
                yield row

    _read(Stream())


def a_persistent_worker_keeps_its_writes():
    def load(self, index):
        return self.rows[index].mul_(2)  # fault: dataset_modified

    _read(_Data(load, rows=torch.rand(12, 4)), 2, num_workers=1, persistent_workers=True)


def a_worker_writes_shared_memory():
    def load(self, index):
        return self.rows[index].mul_(2)  # fault: dataset_modified

    _read(_Data(load, rows=torch.rand(12, 4).share_memory_()), 1, num_workers=1)


def a_forked_workers_writes_go_with_it():
    data = _Data(lambda self, index: self.rows[index].mul_(2), rows=torch.rand(12, 4))
    before = data.rows.clone()
    _read(data, 2, num_workers=1)
    assert data.rows.equal(before)


def copies_are_augmented():
    def load(self, index):
        first, second = self.rows[index].copy(), torch.tensor(self.rows[index])
        first += 1
        second[:2] = 0
        return first, second

    _read(_Data(load, rows=_samples(4)))


def caches_are_filled_once():
    def load(self, index):
        if not self.ready[index]:
            self.blank[index] = self.rows[index] * 2
            self.dirty[index, :3] = self.rows[index, :3]
            self.tensors[index].copy_(torch.rand(4)).mul_(2)
            self.found[index] = torch.rand(4).add_(1)
            row = self.rows[index]
            row -= row.mean()
            self.ready[index] = True
        return self.blank[index], self.tensors[index]

    blanks = {"blank": np.zeros((12, 4)), "tensors": torch.empty(12, 4), "ready": [False] * 12}
    _read(_Data(load, rows=_samples(4), dirty=_samples(4), found={}, **blanks))


def scratch_buffers_are_reused():
    def load(self, index):
        buffer, padded, length = self.buffer, self.padded, 1 + index % 4
        buffer[:] = self.rows[index]
        buffer *= 2
        padded[length:] = 0
        padded[:length] = self.rows[index, :length]
        scaled = self.tensor.copy_(torch.from_numpy(buffer)).add_(1)
        self.working[index] = self.rows[index]
        noisy = self.working[index]
        noisy += _rng.normal(size=4)
        return buffer.copy(), padded.copy(), scaled.clone(), noisy

    rows, dirty = _samples(4), {"buffer": _rng.normal(size=4), "padded": _rng.normal(size=4)}
    _read(_Data(load, rows=rows, tensor=torch.rand(4), working=rows.copy(), **dirty))


def counters_and_state_advance():
    def load(self, index):
        self.visits[index] += 1
        self.classes[index % 3] += 1
        self.walk += _rng.normal(size=3)
        total = self.total
        total += self.walk
        _rng.shuffle(self.order)
        return self.walk.copy()

    counts = {"visits": torch.zeros(12), "classes": np.arange(3), "total": np.zeros(3)}
    _read(_Data(load, walk=_rng.normal(size=3), order=np.arange(12), **counts))


def a_repair_is_needed_only_once():
    _read(_Data(lambda self, index: self.rows[index].clamp_(min=0), rows=torch.randn(12, 9)))


def the_training_loop_relabels_between_epochs():
    data = TensorDataset(torch.rand(12, 4))
    for _ in range(3):
        _read(data, 1)
        data.tensors[0].mul_(0.5)
