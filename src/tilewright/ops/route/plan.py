"""How tokens are routed, and the sizes that the kernel takes from that."""

from dataclasses import dataclass

from tilewright.planning.matrix import power_of_two

MAX_GROUPS = 128  # One warp compares each with each, and more would compile for minutes.


@dataclass(frozen=True)
class Routing:
    experts: int
    top_k: int
    sigmoid: bool
    renormalize: bool
    groups: int
    top_groups: int

    @property
    def group_size(self) -> int:
        return self.experts // self.groups

    @property
    def padded_groups(self) -> int:
        return power_of_two(self.groups)

    @property
    def padded_size(self) -> int:
        return power_of_two(self.group_size)

    @property
    def padded_top_k(self) -> int:
        return power_of_two(self.top_k)

    @property
    def tokens_each(self) -> int:
        """A program is one warp, whose reductions need no shared memory."""
        return max(32 // (self.padded_groups * self.padded_size), 1)
