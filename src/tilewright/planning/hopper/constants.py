"""The constants of the Hopper cost model. `tools/fit_cost_model.py` writes their values.

They are fitted together, so they are only roughly physical. Times are microseconds. A slab is 64 of
K, and a line is one row of a slab.
"""

from typing import NamedTuple


class Constants(NamedTuple):
    tensor: float = 0.00118  # for one column of a 64-row block, over a slab
    narrowest: float = 37  # columns' worth of time that reading the block takes
    landing: float = 0.000678  # for a line to arrive in an SM
    landing_odd_sector: float = 0.334
    landing_odd_line: float = 0.152
    asking: float = 0.000761  # for an SM to ask for a line
    asking_odd_sector: float = 0.876
    asking_odd_line: float = 0.276
    queueing: float = 0.000337  # for each cluster that reads the same lines
    queueing_odd_sector: float = 6.44
    latency: float = 0.402  # of a load
    stages_held: float = 1.38  # that are being read, and so hide none of it
    step: float = 0.0989  # barriers and branches
    padded_k: float = 0.369  # what K past the end costs, beside real K
    l2: float = 0.000981  # for 128 lines
    l2_odd_sector: float = 0.921
    l2_odd_line: float = 0.321
    l2_b: float = 0.297
    l2_power: float = 0.0893
    finish: float = 0.0469  # for each tile
    chunk: float = 0.0663  # for each staged chunk
    result: float = 0.000224  # for each column of a block
    instruction: float = 5.85e-05  # likewise, for each instruction of the epilogue
    direct_swapped: float = 0.0017  # likewise, where threads store single elements
    crowded_groups: float = 5.85
    write: float = 0.0597  # for 2^21 results
    write_odd: float = 9.51
    write_short: float = 6.16
    write_direct: float = 37.9
    start: float = 1.36
    late: float = 0.256  # more, if the set-up waits for the kernel before to end
    late_group: float = 0.221
    late_cluster: float = 0.238
    late_beside: float = 0.323  # the part of that where half the SMs are free
    late_doubled: float = 1.2
    gather_sum: float = 0.00997  # for each column of a block sent within a cluster
    gather_cta: float = 0.0781
    meeting: float = 2.06  # in the workspace
    meeting_sum: float = 0.109  # for 1,024 sums
    meeting_sharer: float = 0.0833
    uneven: float = 0.71  # how often both CTAs of an SM have the extra tile
    alternating: float = 2.22  # the weight of epilogues that run behind another group's loop
    alternating_exposed: float = 0.0673
    exposed: float = 1.51  # the weight of epilogues between one group's loops
    exposed_doubled: float = 1.89
    memory: float = 1.01  # over the time at the target's bandwidth
    overlap: float = 3.07  # the norm that joins memory time and SM time
    clumping: float = 0.332


FITTED = Constants()
