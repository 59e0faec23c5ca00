"""Quantizes a model block by block. Each is fitted to what the quantized ones before it give."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.formats.quantized import Quantized
from tilewright.models.calibrating.batches import call
from tilewright.models.calibrating.fitting import fit_experts, fit_linear
from tilewright.models.calibrating.observers import Moments, observed
from tilewright.models.calibrating.smoothing import smooth, swap
from tilewright.models.calibrating.stepping import Call, Stepper, blocks_of
from tilewright.models.calibration import forget_inputs
from tilewright.models.progress import tracked
from tilewright.models.weights import Job, with_global_scales


@contextmanager
def _evaluating(model: Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        with (
            torch.no_grad(),
            torch.autocast("cuda", enabled=False),
            torch.autocast("cpu", enabled=False),
        ):
            yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def undone_on_error(model: Module, jobs: Collection[Job]) -> Iterator[None]:
    """Until it ends, it holds each weight as it was."""
    plain = [(w.layer, name, getattr(w.layer, name)) for w, _ in jobs for name in w.names]
    values: Any = {t: t.data for t in model.parameters() if not isinstance(t, Quantized)}
    try:
        yield
    except BaseException:
        swap(values)
        for layer, name, weight in plain:
            setattr(layer, name, weight)
            forget_inputs(layer)
        raise


def _warn(paths: Sequence[str], what: str) -> None:
    if paths:
        layers = f"{paths[0] or 'the model'}" + f" and {len(paths) - 1} more" * (len(paths) > 1)
        logging.getLogger("tilewright").warning("calibration gave %s %s", layers, what)


def calibrate(
    model: Module,
    jobs: Mapping[str, Job],
    activations: str | None,
    batches: Sequence[Tensor],
    fetch: Callable[[Module], None] = lambda module: None,
) -> None:
    """`model` is patched. `fetch` is told of a module before its weights are needed."""
    waiting, unseen, starved = dict(jobs), list[str](), list[str]()
    blocks = blocks_of(model, {job.weights.layer for job in jobs.values()})
    stepper = Stepper(model, blocks, batches)
    uses = Counter(t for module in model.modules() for t in module.parameters(recurse=False))
    tied = {t for t, count in uses.items() if count > 1}
    del uses

    def fit(paths: Sequence[str], calls: Iterable[Call]) -> None:
        own = with_global_scales({path: waiting.pop(path) for path in paths})
        found = observed({path: job.weights for path, job in own.items()}, calls)
        for path, job in own.items():
            if (seen := found.pop(path, None)) is None:
                job.round()
                job.weights.layer.input_dtype = activations
                unseen.append(path)
                continue
            if seen.tokens < job.weights.first.shape[-1]:
                starved.append(path)
            if isinstance(seen, Moments):
                fit_linear(path, job, seen, activations)
            else:
                fit_experts(path, job, seen, activations)

    with _evaluating(model):
        for block in tracked(stepper.steps(), "Calibrating", total=len(blocks)):
            fetch(block)
            inside = set(block.modules())
            if paths := [path for path, job in waiting.items() if job.weights.layer in inside]:
                if activations == "int8":
                    smooth(block, {jobs[path].weights.layer for path in paths}, stepper, tied)
                fit(paths, stepper.calls())
        if waiting:  # such as the output head
            fetch(model)
            fit([*waiting], (partial(call, model, batch) for batch in batches))
    _warn(unseen, "no input, so they are rounded as with no data")
    _warn(starved, "fewer tokens than columns, so they gain little by it: give it more text")
