"""Codes that the recorder writes and the readers use. Their numbers are part of the log format."""

from enum import IntEnum

HELD_BY = "held by "  # and then a path: the category of a block from before an attach

_C10_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "ComplexHalf": "complex32",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}


class Role(IntEnum):
    """What an operator does with a tensor."""

    READ = 0
    WRITE = 1  # overwritten without being read: `out=`, `copy_`, `fill_`
    UPDATE = 2  # read and written in place
    OUTPUT = 3  # new memory that the operator filled
    VIEW = 4  # only its shape or identity was used, or it is a view being returned
    EMPTY = 5  # new memory that the operator left unwritten


class Origin(IntEnum):
    """How the recorder came to know a block."""

    ALLOCATED = 0
    EARLIER = 1  # live before the recording began
    EXTERNAL = 2  # NumPy's, shared memory or a mapped file, from when it was first seen
    INHERITED = 3  # a forked child's view of its parent's block: not counted again
    OBSERVED = 4  # a storage seen through operators, so its lifetime is approximate
    SEGMENT = 5  # not a block: memory that a caching allocator reserved
    MAPPED_RANGE = 6  # the same, as part of an expandable segment


def dtype_name(name: str) -> str:
    """As Python spells it. The native engine and torch's flight recorder give c10's name."""
    return _C10_DTYPES.get(name, name.lower())
