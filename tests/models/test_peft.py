"""peft's adapters on patched models. `test_examples.py` trains them on a real one."""

import copy
import gc

import folders
import peft
import pytest
import torch
from codes import values_of
from tiny_models import assert_near, prompts, tiny
from torch.multiprocessing.reductions import StorageWeakRef

import tilewright as tw
from tilewright.models import experts

pytestmark = pytest.mark.usefixtures("reference_only")
IDS = prompts(lengths=(7, 7))[0]
SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
TARGETS = {
    "llama": {"target_modules": SEVEN},
    "gpt2": {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True},
    "mixtral": {"target_modules": SEVEN[:4], "target_parameters": EXPERTS},
    "gpt_oss": {"target_modules": SEVEN[:4], "target_parameters": EXPERTS},
}


def adapted(model, **targets):
    """No adapter starts at zero, so each changes the logits."""
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, lora_alpha=2, init_lora_weights=False, **targets)
    return peft.get_peft_model(model, config).eval()


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("family", TARGETS)
@pytest.mark.parametrize("weights", [None, "int4"])
def test_adapters_train_and_merge_into_a_stock_checkpoint(tmp_path, family, weights):
    base, stock = tw.patch(tiny(family), weights=weights, merge=True), tiny(family)
    stock.load_state_dict({name: values_of(t) for name, t in base.state_dict().items()})
    ours, theirs = (adapted(model, **TARGETS[family]) for model in (base, stock))
    adapters = trainable(ours)
    for model in (ours, theirs):
        model(IDS, labels=IDS).loss.backward()
    assert adapters.keys() == trainable(theirs).keys()
    for name, wanted in trainable(theirs).items():
        assert_near(adapters[name].grad, wanted.grad)
    with torch.no_grad():
        expected = theirs(IDS).logits
        assert_near(ours(IDS).logits, expected)
        assert trainable(tw.unpatch(ours)).keys() == adapters.keys()
        ours.merge_and_unload().save_pretrained(tmp_path)
        assert_near(folders.stock(tmp_path)(IDS).logits, expected)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_adapters_on_quantized_experts_keep_no_decoded_stack(family, monkeypatch):
    stacks, run = [], experts.run

    def noting(t, options):
        stacks.extend(StorageWeakRef(stack.untyped_storage()) for stack in t[1:3])
        return run(t, options)

    monkeypatch.setattr(experts, "run", noting)
    model = adapted(tw.patch(tiny(family), weights="int4"), **TARGETS[family])
    loss = model(IDS, labels=IDS).loss
    gc.collect()
    assert [stack.expired() for stack in stacks] == [True] * 4
    loss.backward()
    assert all(p.grad.any() for p in trainable(model).values())


@pytest.mark.parametrize("reentrant", [False, True])
def test_adapters_on_quantized_experts_train_under_checkpointing_and_autocast(reentrant):
    grads = []
    for checkpoints in (False, True):
        base = tw.patch(tiny("mixtral", num_experts_per_tok=4), weights="int8", activations="int8")
        if checkpoints:
            base.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model = adapted(base, target_modules=[], target_parameters=EXPERTS).train()
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(IDS, labels=IDS, use_cache=False).loss
        loss.backward()
        grads.append(torch.cat([p.grad.flatten() for p in trainable(model).values()]))
    # The reentrant kind first runs with no gradient, and so rounds otherwise.
    assert_near(*grads, 2**-4 if reentrant else 1e-9)


@torch.no_grad()
@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize(
    "family, targets",
    [
        ("llama", TARGETS["llama"]),
        ("mixtral", {"target_modules": [], "target_parameters": EXPERTS}),
    ],
)
def test_merging_into_codes_is_refused_and_harms_nothing(family, targets, safe):
    model = adapted(tw.patch(tiny(family), weights="int4"), **targets)
    expected = model(IDS).logits
    with pytest.raises(ValueError, match=r"cannot be updated in place.*call tw\.unpatch\(model\)"):
        model.merge_and_unload(safe_merge=safe)
    assert torch.equal(model(IDS).logits, expected)
    assert_near(tw.unpatch(model).merge_and_unload(safe_merge=safe)(IDS).logits, expected)


def test_a_merge_that_assigns_the_weight_is_refused_and_not_lost():
    config = peft.HRAConfig(target_modules=["q_proj"], init_weights=False)
    model = peft.get_peft_model(tw.patch(tiny("llama"), weights="int8"), config)
    with pytest.raises(ValueError, match=r"tw\.unpatch\(model\)"):
        model.merge_and_unload()


def test_patching_after_peft_leaves_the_adapters_plain():
    targets = TARGETS["llama"] | {"modules_to_save": ["lm_head"]}
    late = adapted(tiny("llama"), **targets)
    adapters = trainable(late)
    tw.patch(late, weights="int4", skip=())
    assert all(trainable(late)[name] is p for name, p in adapters.items())
    early = adapted(tw.patch(tiny("llama"), weights="int4"), **targets)
    assert_near(late(IDS).logits, early(IDS).logits)


@torch.no_grad()
def test_adapters_are_saved_alone_and_copied_with_their_model(tmp_path):
    base = tw.patch(tiny("llama"), weights="int4", merge=True)
    model = adapted(copy.deepcopy(base), **TARGETS["llama"])
    model.save_pretrained(tmp_path)
    for twin in (
        peft.PeftModel.from_pretrained(base, tmp_path, torch_device="cpu"),
        copy.deepcopy(model),
    ):
        assert torch.equal(twin(IDS).logits, model(IDS).logits)


@torch.no_grad()
def test_separate_experts_keep_their_adapters_until_those_are_merged(tmp_path):
    stock = folders.write_quantized(tmp_path, folders.GPTQ | {"desc_act": True}, "mixtral")
    model = adapted(tw.load(tmp_path, device="cpu"), target_modules=["each.1.2"])
    expected = model(IDS).logits
    merged = tw.unpatch(tw.unpatch(model).merge_and_unload())
    assert list(map(type, merged.modules())) == list(map(type, stock.modules()))
    assert_near(merged(IDS).logits, expected)
