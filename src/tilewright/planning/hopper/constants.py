"""The constants of the Hopper cost model. `tools/fit_cost_model.py` writes their values.

They are fitted together, so they are only roughly physical. Times are microseconds. A slab is 64 of
K, and a line is one row of a slab.
"""

from typing import NamedTuple


class Constants(NamedTuple):
    tensor: float = 0.00113  # for one column of a 64-row block, over a slab
    narrowest: float = 42.5  # columns' worth of time that reading the block takes
    landing: float = 0.000652  # for a line to arrive in an SM
    landing_odd_sector: float = 0.404
    landing_odd_line: float = 0.0715
    asking: float = 0.000204  # for an SM to ask for a line
    asking_odd_sector: float = 6.58
    asking_odd_line: float = 3.06
    queueing: float = 0.000146  # for each cluster that reads the same lines
    queueing_odd_sector: float = 22.2
    latency: float = 0.281  # of a load
    stages_held: float = 1.49  # that are being read, and so hide none of it
    step: float = 0.117  # barriers and branches
    shallow: float = 0.524  # more tensor time, over the number of stages
    padded_k: float = 0.376  # what K past the end costs, beside real K
    promotion_step: float = 0.142  # for a block of fp8, from its first product to its last addition
    promotion_column: float = 0.000626
    promotion_scales: float = 0.025  # likewise, for each operand that has scales along K
    promotion_tensor: float = 0.00298  # more tensor time
    promotion_tensor_scales: float = 0.0211  # yet more, for each such operand
    promotion_tensor_jump: float = 0.284  # yet more, if the loop serves several widths
    promotion_one_block: float = 0.0782  # yet more, where a step's overhead serves a single block
    promotion_shared: float = 0.191  # yet more, for narrow tiles that several groups share
    promotion_finish: float = 0.64  # more time for the epilogue
    promotion_late: float = 0.28  # for each group, if no other kernel fits beside it
    decoding: float = 0.0217  # for a block of codes, over a slab
    decoding_scales: float = 0.0387  # more, if each value is scaled
    decoding_jump: float = 0.0312  # more, if the loop serves several widths
    decoding_cluster: float = 0.00753
    decoding_groups: float = 0.0537  # more, where each run of products is waited for
    decoding_alone: float = 0.398  # times as long, if no other group fills the gaps
    decoding_late: float = 0.112  # for each group, if no other kernel fits beside it
    decoding_column: float = 0.000481
    decoding_step: float = 0.314
    l2: float = 0.00107  # for 128 lines
    l2_odd_sector: float = 0.998
    l2_odd_line: float = 0.449
    l2_b: float = 0.37
    l2_power: float = 0.0896
    finish: float = 0.0976  # for each tile
    chunk: float = 0.0307  # for each staged chunk
    result: float = 0.000914  # for each column of a block
    instruction: float = 0.0004  # likewise, for each instruction of the epilogue
    direct_swapped: float = 0.00115  # likewise, where threads store single elements
    crowded_groups: float = 0.904
    write: float = 0.0886  # for 2^21 results
    write_odd: float = 7.74
    write_short: float = 2.93
    write_direct: float = 29.3
    start: float = 1.35
    late: float = 0.248  # more, if the set-up waits for the kernel before to end
    late_group: float = 0.192
    late_cluster: float = 0.227
    late_beside: float = 0.202  # the part of that where half the SMs are free
    late_doubled: float = 1.5
    gather_sum: float = 0.0122  # for each column of a block sent within a cluster
    gather_cta: float = 0.0855
    relaunch: float = 2.04  # for each further wave of clusters that do one tile
    meeting: float = 2.77  # in the workspace
    meeting_sum: float = 0.00188  # for 1,024 sums
    meeting_sharer: float = 0.0764
    meeting_least: float = 7  # thousands of sums, which take as long as any fewer
    uneven: float = 0.68  # how often both CTAs of an SM have the extra tile
    alternating: float = 2.25  # the weight of epilogues that run behind another group's loop
    alternating_exposed: float = 0.255
    exposed: float = 1.57  # the weight of epilogues between one group's loops
    exposed_doubled: float = 1.7
    memory: float = 0.975  # over the time at the target's bandwidth
    memory_idle: float = 0.172  # more, for the share of SM time that the waves leave unused
    overlap: float = 3.87  # the norm that joins memory time and SM time
    drift: float = 0.175
    clumping: float = 0.4


FITTED = Constants()
