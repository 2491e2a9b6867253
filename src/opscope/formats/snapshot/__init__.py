"""PyTorch allocator snapshots, as `torch.cuda.memory._dump_snapshot` and torch_npu write them."""

from opscope.formats.snapshot.reader import detect, read

__all__ = ["detect", "read"]
