"""The constants of the Hopper cost model. `tools/fit_cost_model.py` writes their values.

They are fitted together, so they are only roughly physical. Times are microseconds. A slab is 64 of
K, and a line is one row of a slab.
"""

from typing import NamedTuple


class Constants(NamedTuple):
    tensor: float = 0.00108  # for one column of a 64-row block, over a slab
    narrowest: float = 48.4  # columns' worth of time that reading the block takes
    landing: float = 0.000376  # for a line to arrive in an SM
    landing_odd_sector: float = 1.33
    landing_odd_line: float = 0.221
    asking: float = 0.000139  # for an SM to ask for a line
    asking_odd_sector: float = 8.33
    asking_odd_line: float = 4.64
    queueing: float = 0.000108  # for each cluster that reads the same lines
    queueing_odd_sector: float = 18.1
    latency: float = 0.607  # of a load
    stages_held: float = 1.18  # that are being read, and so hide none of it
    step: float = 0.0373  # barriers and branches
    shallow: float = 0.124  # more tensor time, over the number of stages
    padded_k: float = 0.409  # what K past the end costs, beside real K
    promotion_step: float = 0.0793  # for a block of fp8, from its first MMA to its last addition
    promotion_column: float = 0.000262
    promotion_sums: float = 0.000756  # likewise, for each column that its loop holds
    promotion_jump: float = 0.019  # likewise, if the loop serves several widths
    promotion_scales: float = 0.0318  # likewise, for each operand that has scales along K
    promotion_tensor: float = 0.000628  # more tensor time
    promotion_tensor_scales: float = 0.0949  # yet more, for each such operand
    promotion_tensor_jump: float = 0.294  # yet more, if the loop serves several widths
    promotion_one_block: float = 0.0513  # yet more, where a step's overhead serves a single block
    promotion_shared: float = 0.279  # yet more, for narrow tiles that several groups share
    promotion_smem_scales: float = 0.106  # what is left of the scales' cost with those
    promotion_finish: float = 0.0269  # more time for the epilogue
    promotion_late: float = 0.0441  # for each group, if no other kernel fits beside it
    dequant: float = 0.0391  # for a block of codes, over a slab
    dequant_scales: float = 0.0185  # more, if each value is scaled
    dequant_sums: float = 0.000138  # or else, for each column that its loop holds
    dequant_jump: float = 0.0229  # more, if the loop serves several widths
    dequant_cluster: float = 0.00712
    dequant_groups: float = 0.109  # for each step, where its last MMAs are waited for
    dequant_alone: float = 0.654  # times as long, if no other group fills the gaps
    dequant_late: float = 0.0148  # for each group, if no other kernel fits beside it
    dequant_column: float = 0.000395
    dequant_step: float = 0.248
    groupwise_unpack: float = 0.0451  # for a block of nibbles, over a slab
    groupwise_span: float = 0.00149  # for adding one of its sums
    groupwise_pass: float = 0.0488  # more, for each further pass
    groupwise_jump: float = 0.0408  # more, if the loop serves several widths
    groupwise_column: float = 0.00036  # more, for each column
    groupwise_scales: float = 0.000753  # likewise, if MMA-N has scales along K
    groupwise_exposed: float = 1.22  # of the shorter of that and the tensor time
    groupwise_exposed_passes: float = 0.403
    groupwise_alone: float = 0.607  # of both, for a group on its own
    groupwise_step: float = 0.222
    groupwise_wait: float = 0.00881  # for each sum
    l2: float = 0.000931  # for 128 lines
    l2_odd_sector: float = 0.953
    l2_odd_line: float = 0.411
    l2_b: float = 0.475
    l2_power: float = 0.14
    finish: float = 0.0703  # for each tile
    chunk: float = 0.0466  # for each staged chunk
    result: float = 0.000714  # for each column of a block
    instruction: float = 0.000355  # likewise, for each instruction of the epilogue
    direct_swapped: float = 5.35e-05  # likewise, where threads store single elements
    crowded_groups: float = 1.43
    write: float = 0.407  # for 2^21 results
    write_odd: float = 0.745
    write_short: float = 0.604
    write_direct: float = 4.73
    start: float = 1.51
    late: float = 0.21  # more, if the set-up waits for the kernel before to end
    late_group: float = 0.148
    late_cluster: float = 0.347
    late_beside: float = 0.132  # the part of that where half the SMs are free
    late_doubled: float = 0.743
    cluster_sum: float = 0.0104  # for each column of a block sent within a cluster
    cluster_cta: float = 0.0848
    relaunch: float = 2.93  # for each further wave of clusters that do one tile
    fixup: float = 0.23  # in the workspace
    fixup_sum: float = 0.123  # for 1,024 sums
    fixup_sharer: float = 0.0588
    fixup_least: float = 14.8  # thousands of sums, which take as long as any fewer
    uneven: float = 0.631  # how often both CTAs of an SM have the extra tile
    pingpong: float = 2.11  # the weight of epilogues that run behind another group's loop
    pingpong_exposed: float = 0.781
    exposed: float = 1.97  # the weight of epilogues between one group's loops
    exposed_doubled: float = 1.75
    memory: float = 0.882  # over the time at the target's bandwidth
    memory_idle: float = 0.0601  # more, for the share of SM time that the waves leave unused
    overlap: float = 2.82  # the norm that joins memory time and SM time
    drift: float = 0.155
    clumping: float = 0.0439


FITTED = Constants()
