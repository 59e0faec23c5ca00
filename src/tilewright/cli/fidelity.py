"""How far a quantized model is from its source, on a short text."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.checkpoints.texts import tokenizer_of, windows
from tilewright.models.calibrating.batches import checked_batches

TEXT = """\
The ferry left the island at seven, as it had every morning since the bridge was closed. Marta \
counted the crates of apples on the deck, found that two were missing, and went to ask the captain \
whether he had seen them. "They are under the bench," he said. "I moved them because it is going \
to rain."

Rain forms when warm, damp air rises and cools. The water that it carries condenses on specks of \
dust or salt, and the drops grow until they are too heavy to stay aloft. Mountains force air \
upward, which is why one side of a range is often green while the other is dry.

Question: A crate holds 24 apples. If Marta sells 5 crates and has 3 left, how many apples did she \
bring?
Answer: She brought 5 + 3 = 8 crates, and 8 times 24 is 192 apples.

def total_price(crates, price_per_apple):
    \"\"\"Return the price of all the apples in a list of crates.\"\"\"
    total = 0
    for crate in crates:
        total += len(crate) * price_per_apple
    return total

Dear Mr. Okafor, thank you for your letter of 12 March. We are sorry that your order arrived late, \
and we will refund the cost of delivery within ten working days. Please let us know if there is \
anything else that we can do.

Le bateau arrive au port vers midi, et le marché est déjà plein de monde.
"""


def sample_ids(source: Any, model: Any) -> Tensor:
    """`[1, S]`. It raises a `ValueError` if the model has no tokenizer that suits it."""
    return checked_batches(windows(TEXT, tokenizer_of(source), model.config)[:1], model)[0]


def distance(logits: Tensor, source_logits: Tensor) -> str:
    """The mean KL divergence of the next token, and how often the likeliest one is the same."""
    ours, theirs = (t.flatten(0, -2).float() for t in (logits, source_logits))
    # A token that a model rules out would give 0 times infinity.
    q, p = (t.clamp(min=torch.finfo(t.dtype).min / 2).log_softmax(1) for t in (ours, theirs))
    divergence = F.kl_div(q, p, reduction="batchmean", log_target=True).clamp(min=0)
    agreement = (ours.argmax(1) == theirs.argmax(1)).float().mean()
    found = f"KL divergence {divergence:.4f}, top-1 agreement {agreement:.1%}"
    return f"against its source, on {len(ours)} tokens: {found}"
