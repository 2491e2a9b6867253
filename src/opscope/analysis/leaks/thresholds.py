"""What the user may tune in the search for leaks."""

from typing import Annotated

from msgspec import Struct

from opscope.analysis.options import threshold


class Thresholds(Struct, frozen=True):
    leak_min_steps: Annotated[int, threshold("N", "steps over which memory must pile up", ge=2)] = 4
    leak_min_bytes: Annotated[
        int, threshold("SIZE", "the least growth a step that counts as a leak", ge=0)
    ] = 1024
    leak_marks: Annotated[
        tuple[str, ...],
        threshold(
            "A,B,C",
            "what is allocated between marks A and B must be free by C; or NAME[:N]",
            max_length=3,
        ),
    ] = ()
    pinned_view_ratio: Annotated[
        float, threshold("N", "how many times larger than its views a storage must be", gt=1)
    ] = 4.0
    pinned_view_min_bytes: Annotated[
        int, threshold("SIZE", "the least memory that views must pin in all", ge=0)
    ] = 2**20

    def __post_init__(self) -> None:
        if len(self.leak_marks) == 2:
            raise ValueError("leak_marks takes three names, or one for all three")
