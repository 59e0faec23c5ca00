"""What the kernels around the experts' two products need to know."""

from dataclasses import dataclass
from typing import NamedTuple

from tilewright.planning.product import Matrix, power_of_two

MAX_EXPERTS = 1024
MAX_GROUPS = 128  # One warp compares each with each, and more would compile for minutes.
MAX_TOKENS = 32768  # at a time; more are done in turns, which bounds the scratch memory


def worth_sorting(tokens: int, top_k: int, experts: int, as_matvecs: bool) -> bool:
    """Without a sort, an expert's weights are read for each of its tokens.

    Matvecs read them again from L2. With even routing they would gain up to twice their limit here,
    but real tokens share more of their experts.
    """
    return (tokens - 1) * top_k * (4 if as_matvecs else 16) > experts


class Layer(NamedTuple):
    """A mixture of experts, without the weights of the experts."""

    tokens: int
    top_k: int
    experts: int
    hidden: int
    map_size: int
    x: Matrix
    weights: Matrix
    ids: Matrix
    smooth: Matrix | None
    expert_map: Matrix | None
    out: Matrix
    weight_on_input: bool
    tables: tuple[tuple[int, int], ...]  # if sorted, each product's tile height and most tile rows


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
