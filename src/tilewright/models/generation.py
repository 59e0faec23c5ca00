"""The decoder as the loop of transformers' `generate`, which prepares sampling and stopping."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.models.decoder import Decoder
from tilewright.models.layers import obstacle


def _fetch(tensor: Tensor) -> Callable[[], Tensor]:
    """Starts a copy to the host. Taking it waits for nothing that was queued later."""
    if not tensor.is_cuda:
        return lambda: tensor
    copy = tensor.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def take() -> Tensor:
        copied.synchronize()
        return copy

    return take


def _check_finite(finite: Tensor) -> None:
    if not finite.all():
        came = "the model's logits are NaN or infinite"
        raise ValueError(f"{came}: want finite weights, and a dtype whose range holds their sums")


def _checked(ids: Tensor, scores: Tensor) -> Tensor:
    _check_finite(scores.amax(-1).isfinite())
    return scores


def context_of(config: Any) -> int | None:
    """How many positions a model takes. Stretching its rotary embedding may leave the config's."""
    config = config.get_text_config()
    names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
    context = next(filter(None, (getattr(config, name, None) for name in names)), None)
    if context is None or context < 0:
        return None
    rotary = getattr(config, "rope_parameters", None) or {}
    if rotary.get("rope_type") in ("linear", "dynamic"):
        return int(context * max(rotary.get("factor") or 1, 1))
    for one in (rotary, *rotary.values()):  # Each type of layer may have its own.
        if isinstance(one, dict) and one.get("rope_type") == "yarn":
            original = one.get("original_max_position_embeddings") or context
            context = max(context, int(original * (one.get("factor") or 1)))
    return context


def _loop(
    decoder: Decoder,
    streamer: Any,
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **inputs: Any,
) -> Tensor:
    ids, logits = input_ids, decoder.start(input_ids, inputs.get("attention_mask"))
    done = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
    while ids.shape[1] < generation_config.max_length:
        scores = logits_processor(ids, logits.to(torch.float32, copy=True))
        odds = scores
        if generation_config.do_sample:  # as `multinomial` draws, which would crash on a NaN
            odds = scores.softmax(-1) / torch.empty_like(scores).exponential_()
        best, tokens = odds.max(-1)
        tokens = tokens.masked_fill(done, generation_config.pad_token_id or 0)
        ids = torch.cat([ids, tokens[:, None]], 1)
        done = done | stopping_criteria(ids, scores)
        news = _fetch(torch.stack([tokens, done, best.isfinite()]))
        # The next step is queued before the host learns if it is needed, so the GPU never idles.
        if ids.shape[1] < generation_config.max_length:
            logits = decoder.step(tokens)
        chosen, ended, finite = news()
        _check_finite(finite)
        if streamer is not None:
            streamer.put(chosen)
        if ended.all():
            break
    if streamer is not None:
        streamer.end()
    return ids


class Generator:
    """`model.generate` for greedy or sampled tokens, on the decoder if it knows the model."""

    def __init__(self, model: Any, batch: int, capacity: int) -> None:
        self.model, self.obstacle = model, obstacle(model)
        self.decoder = None if self.obstacle else Decoder(model, batch, capacity)

    def _stops(self, tokenizer: Any) -> Any:
        """For the checkpoint's stop strings. `generate` takes no tokenizer with a custom loop."""
        from transformers import StoppingCriteriaList, StopStringCriteria

        strings = self.model.generation_config.stop_strings
        return StoppingCriteriaList([StopStringCriteria(tokenizer, strings)] if strings else [])

    def __call__(
        self, ids: Tensor, mask: Tensor, streamer: Any = None, tokenizer: Any = None, **options: Any
    ) -> Tensor:
        """`ids` are padded on the left. Returns the new tokens."""
        if self.decoder is not None:
            options["custom_generate"] = partial(_loop, self.decoder, streamer)
        else:
            options["logits_processor"] = [_checked, *options.get("logits_processor", ())]
        if tokenizer is not None:
            options |= {"stopping_criteria": self._stops(tokenizer), "stop_strings": None}
        options |= {"num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
        whole = self.model.generate(ids, attention_mask=mask, streamer=streamer, **options)
        return whole[:, ids.shape[1] :]

    def answers(self, ids: Tensor, mask: Tensor, tokenizer: Any, **options: Any) -> list[list[int]]:
        """Each sequence's new tokens, up to its own end token or stop string."""
        new = self(ids, mask, tokenizer=tokenizer, **options)
        eos = self.model.generation_config.eos_token_id
        ended = torch.isin(new, new.new_tensor([] if eos is None else eos))
        whole, stops = torch.cat([ids, new], 1), self._stops(tokenizer)
        for step in range(new.shape[1]) if stops else ():
            ended[:, step] |= stops(whole[:, : ids.shape[1] + step + 1], None)
        lengths = (ended.cumsum(1) == 0).sum(1) + 1
        return [row[:length] for row, length in zip(new.tolist(), lengths.tolist(), strict=True)]
