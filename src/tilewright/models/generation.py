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
        samples = generation_config.do_sample
        tokens = scores.softmax(-1).multinomial(1)[:, 0] if samples else scores.argmax(-1)
        tokens = tokens.masked_fill(done, generation_config.pad_token_id or 0)
        ids = torch.cat([ids, tokens[:, None]], 1)
        done = done | stopping_criteria(ids, scores)
        news = _fetch(torch.stack([tokens, done]))
        # The next step is queued before the host learns if it is needed, so the GPU never idles.
        if ids.shape[1] < generation_config.max_length:
            logits = decoder.step(tokens)
        chosen, ended = news()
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

    def __call__(self, ids: Tensor, mask: Tensor, streamer: Any = None, **options: Any) -> Tensor:
        """`ids` are padded on the left. Returns the new tokens."""
        if self.decoder is not None:
            options["custom_generate"] = partial(_loop, self.decoder, streamer)
        options |= {"num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
        whole = self.model.generate(ids, attention_mask=mask, streamer=streamer, **options)
        return whole[:, ids.shape[1] :]
