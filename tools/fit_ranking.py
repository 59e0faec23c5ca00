"""Trains the networks that correct the Hopper cost model, on the results of `sweep.py`.

    python tools/fit_ranking.py results.jsonl

Sweep after the last `fit_cost_model.py`, so that they learn from such lists as they will be shown.
"""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import typer
from fit_cost_model import load
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from tilewright.ops.gemm.plan.hopper.cost import estimate
from tilewright.ops.gemm.plan.hopper.ranking import DOUBT, WEIGHTS, features

NETWORKS = 4  # Each alone errs by chance among tilings that are nearly as quick.
HIDDEN = (32, 32)
STEPS, SHAPES_A_STEP, RATE = 15000, 64, 5e-3


def trained(inputs: Tensor, misses: Tensor, weights: Tensor) -> list[nn.Linear]:
    """All are `[shapes, tilings, ...]`. An error that a shape's tilings share matters little."""
    layers = [nn.Linear(*sizes) for sizes in pairwise((inputs.shape[-1], *HIDDEN, 1))]
    network = nn.Sequential(*(step for layer in layers for step in (layer, nn.ReLU())))[:-1]
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, total_steps=STEPS)
    for some in torch.randint(len(inputs), (STEPS, SHAPES_A_STEP)):
        error = np.log(DOUBT) * network(inputs[some])[..., 0].tanh() - misses[some]
        shared = (error * weights[some]).sum(1, keepdim=True) / weights[some].sum(1, keepdim=True)
        losses = F.smooth_l1_loss(error, 0.9 * shared.expand_as(error), reduction="none", beta=0.02)
        optimizer.zero_grad()
        (losses * weights[some]).mean().backward()
        optimizer.step()
        rates.step()
    return layers


def main(results: list[Path], seed: int = 0) -> None:
    job, us, owners = load(results)
    times, counts = estimate(job), np.bincount(owners).tolist()
    table = features(job, times)
    low, high = table.min(0).round(3), table.max(0).round(3)
    best = np.array([part.min() for part in np.split(us, np.cumsum(counts)[:-1])])
    mean, spread = table.mean(0), table.std(0)
    columns = ((table - mean) / spread, np.log(us / times.total), (best[owners] / us) ** 3)
    padded = [pad_sequence(torch.tensor(x).float().split(counts), True) for x in columns]
    networks = []
    for own in range(seed, seed + NETWORKS):
        torch.manual_seed(own)
        networks.append([torch.cat([x.weight.T, x.bias[None]]).detach() for x in trained(*padded)])
    layers = [np.stack(alike) for alike in zip(*networks, strict=True)]
    # They train best on standardized inputs, and are then given them as fractions of their ranges.
    layers[0][:, -1] += (low - mean) / spread @ layers[0][:, :-1]
    layers[0][:, :-1] *= ((high - low) / spread)[:, None]
    rounded = [layer.astype(float).round(3).tolist() for layer in layers]
    text = json.dumps({"limits": [low.tolist(), high.tolist()], "layers": rounded})
    WEIGHTS.write_text(text.replace(" ", "").replace("],", "],\n") + "\n")


if __name__ == "__main__":
    typer.run(main)
