"""`tilewright generate` and `bench model`, on small random models."""

import json
import signal
import subprocess
import sys
from functools import partial

import pytest
import torch
import transformers
from conftest import GPU
from folders import edit_json
from tiny_models import PROMPTS, saved, tiny
from typer.testing import CliRunner

from tilewright.cli import app, bench_model
from tilewright.models.generation import context_of


@pytest.fixture
def run(reference_only):
    return lambda *words: CliRunner().invoke(app, [str(word) for word in words])


@pytest.mark.skipif(GPU, reason="float32 would compile every kernel once more")
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_each_prompt_gets_the_answer_that_stock_gives_it_alone(run, tmp_path, family):
    model, answers = tiny(family), []
    for prompt in PROMPTS:
        ids = torch.tensor([[int(word[1:]) for word in prompt.split()]])
        answers.append([f"w{i}" for i in model.generate(ids, max_new_tokens=6)[0, -6:].tolist()])
    model.generation_config.eos_token_id = int((end := answers[0][2])[1:])
    answers = [words[: words.index(end) + 1] if end in words else words for words in answers]
    options = saved(model, tmp_path)
    *lines, _, last = run("generate", *PROMPTS, *options).stdout.splitlines()
    assert lines == [f"[{i}] {' '.join(words)}" for i, words in enumerate(answers, 1)]
    assert last.startswith(f"{sum(map(len, answers))} tokens, ")
    assert run("generate", PROMPTS[1], *options).stdout.startswith(" ".join(answers[1]) + "\n")


def test_sampling_follows_the_seed(run, tmp_path):
    options = saved(tiny("qwen3_moe", dtype=torch.float16, num_experts=2), tmp_path)

    def answers(*words):
        result = run("generate", *PROMPTS, *options, *words)
        assert result.exit_code == 0, result.exception
        return result.stdout.splitlines()[:2]

    hot, greedy = ("--temperature", 2, "--top-p", 0.99), answers()
    assert answers(*hot, "--seed", 1) == answers(*hot, "--seed", 1) != answers(*hot, "--seed", 2)
    assert answers(*hot, "--top-k", 1) == answers("--temperature", 0) == greedy != answers(*hot)
    assert answers("--temperature", 1e-45) == greedy


@pytest.mark.skipif(GPU, reason="float32 would compile every kernel once more")
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_each_answer_ends_at_its_own_stop_string(run, tmp_path, family, monkeypatch):
    options = saved(tiny(family), tmp_path / "m")
    whole = [line.split() for line in run("generate", *PROMPTS, *options).stdout.splitlines()[:2]]
    stop = next(word for word in whole[0][2:-1] if len(word) == 3)
    edit_json(tmp_path / "m/generation_config.json", stop_strings=[stop])
    monkeypatch.setenv("HOME", str(tmp_path))
    lines = run("generate", *PROMPTS, *options, "--model", "~/m").stdout.splitlines()[:2]
    assert [line.split() for line in lines] == [
        words[: words.index(stop) + 1] if stop in words else words for words in whole
    ]


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    "positions, rotary, context",
    [
        (16, {}, 16),
        (16, YARN, 64),
        (64, YARN, 64),
        (16, {"rope_type": "linear", "factor": 2.0}, 32),
    ],
)
def test_the_context_is_as_long_as_the_rotary_embedding_is_stretched(positions, rotary, context):
    text = {"max_position_embeddings": positions, "rope_parameters": {"rope_theta": 1e4} | rotary}
    assert context_of(transformers.MistralConfig(**text)) == context
    assert context_of(transformers.Mistral3Config(text_config=text)) == context


def overflowing(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.model.norm.weight.data = torch.full((64,), torch.inf)
    model.save_pretrained(folder)


def without_tokenizer(folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()


def editing(file, **fields):
    return lambda folder: edit_json(folder / file, **fields)


@pytest.mark.parametrize(
    "family, spoil, prompt, message",
    [
        ("llama", overflowing, "w1", "logits are NaN or infinite"),
        ("gemma2", overflowing, "w1", "logits are NaN or infinite"),
        ("gemma2", without_tokenizer, "w1", "has no tokenizer"),
        ("llama", editing("tokenizer.json", model=1), "w1", "the tokenizer of"),
        ("llama", editing("tokenizer_config.json", chat_template="{{ 1 + x }}"), "w1", "template"),
        ("llama", editing("generation_config.json", eos_token_id="w2"), "w1", "eos_token_id"),
        ("llama", editing("config.json"), "abcdef", "the prompt has token 64"),
        ("llama", editing("config.json", quantization_config={"quant_method": "hqq"}), "w1", "hqq"),
    ],
)
def test_a_checkpoint_that_cannot_answer_ends_with_one_line(
    run, tmp_path, family, spoil, prompt, message
):
    options = saved(tiny(family), tmp_path)
    spoil(tmp_path)
    result = run("generate", prompt, *options, "--top-k", 5)
    last = result.stderr.splitlines()[-1]
    assert (
        result.exit_code == 1
        and last.startswith("error: ")
        and message in last.replace("HQQ", "hqq")
    )


def test_ctrl_c_while_the_command_starts_shows_no_traceback():
    words = [sys.executable, "-X", "importtime", "-m", "tilewright", "plan", "1", "1", "1"]
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A shell's background ignores it.
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, preexec_fn=heed) as process:
        next(line for line in process.stderr if "torch" in line)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == -signal.SIGINT


@pytest.mark.skipif(GPU, reason="the stock contenders would take minutes to compile")
@pytest.mark.parametrize("name", ["tiny", "tiny-moe"])
@pytest.mark.one_in(2)
def test_every_contender_decodes_the_same_model(run, name):
    contenders = ["stock", "stock-whole-grouped", "stock-tuned-eager", "tilewright"]
    words = [word for contender in contenders for word in ("--contender", contender)]
    words += ["--prompt-tokens", 5, "--new-tokens", 4, "--dtype", "float32", "--weights", "int8"]
    lines = run("bench", "model", name, *words, "--layers", 3, "--jsonl").stdout.splitlines()
    *rows, quantized = map(json.loads, lines)
    assert [row["contender"] for row in rows] == contenders and rows[0]["layers"] == 3
    assert all(row["error"] < 1e-5 for row in rows) and 1e-3 < quantized["error"] < 0.05
    fastest = min(row["ms"] for row in rows[:3])
    assert quantized["speedup"] == pytest.approx(fastest / quantized["ms"], abs=1e-3)


@pytest.mark.parametrize(
    "name, parameters", [("llama-3-8b", 8_030_261_248), ("qwen3-30b-a3b", 30_532_122_624)]
)
def test_the_benchmarks_models_have_their_real_sizes(name, parameters):
    model = bench_model.build(name, None, torch.bfloat16, torch.device("meta"))
    assert model.num_parameters() == parameters


@pytest.mark.parametrize(
    "words, message",
    [
        (["generate", "Hi", ""], "the prompt is empty"),
        (["generate", "Hi", "--temperature", "nan"], "--temperature is nan"),
        (["generate", "Hi", "--top-k", 0], "--top-k is 0"),
        (["generate", "Hi", "--top-p", 1.5], "--top-p is 1.5"),
        (["plan", 1, 2**70, 2**40], "N has a size of"),
        (["bench", f"1x{2**70}x1"], "a shape has a size of"),
        (["bench", "model", "gpt-5"], "the model must be one of llama-3-8b"),
        (["bench", "model", "--contender", "stock-fast"], "--contender must be tilewright, or"),
        (["bench", "model", "--weights", "int3"], "weights must be one of"),
    ],
)
def test_bad_input_ends_with_a_message(run, words, message):
    result = run(*words)
    assert result.exit_code == 1 and message in result.stderr
