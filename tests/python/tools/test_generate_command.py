"""`pagewarp generate` as its users see it: text, notes, refusals and exit status."""

import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from pagewarp.__main__ import _main
from pagewarp._tools.engine import prompts
from pagewarp._tools.engine.scheduler import Request
from pagewarp._tools.engine.streaming import Printer, Reply
from pagewarp._tools.messages import Refusal, printable
from support import generation

CONTEXT = 64
TOKENIZER = generation.byte_tokenizer()


@pytest.fixture(scope="module")
def model():
    options = {"vocab_size": 256, "max_position_embeddings": CONTEXT, "pad_token_id": None}
    return generation.eager_pair("llama", "cpu", **options)[0]


@pytest.fixture
def folder(model, tmp_path):
    model.save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    return tmp_path


@pytest.fixture
def command(folder, monkeypatch, capsys):
    def run(*arguments, device="cpu"):
        options = ["--model", str(folder), "--max-new-tokens", "12"]
        options += ["--device", device] if device else []
        monkeypatch.setattr(sys, "argv", ["pagewarp", "generate", *options, *arguments])
        capsys.readouterr()
        _main()
        return capsys.readouterr()

    verbosity = transformers.logging.get_verbosity()
    yield run
    transformers.logging.set_verbosity(verbosity)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def reply(model, text, count=12):
    return printable(TOKENIZER.decode(generation.greedy(model, TOKENIZER.encode(text), count)))


def test_one_prompt_prints_only_its_reply(command, model):
    out, err = command("Hello")
    assert out == reply(model, "Hello") + "\n"
    assert "in float32 on the CPU\nReply 1 was cut at 12 tokens by --max-new-tokens\n" in err
    assert re.search(r"5 prompt tokens, 12 new; prefill \S+ tokens/s, decode \S+ tokens/s\n$", err)


@pytest.mark.parametrize("cache", ["1000", "32"])
def test_several_prompts_print_in_order_even_if_they_wait_for_pages(command, model, cache):
    first, second = "[bold]\x1b[2J\né", "b"
    out, err = command(first, second, "--cache-tokens", cache)
    assert out == f"[1] [bold]\\x1b[2J é\n{reply(model, first)}\n\n[2] b\n{reply(model, second)}\n"
    assert ("some prompts will wait" in err) == (cache == "32")


@pytest.fixture
def pipe(monkeypatch):
    return lambda data: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.mark.parametrize("text", ["añ\nb", "\ufeffañ\nb", "\ufeffañ\r\nb", "añ\rb"])
def test_a_dash_reads_standard_input_as_editors_save_it(command, model, pipe, text):
    pipe(text.encode())
    out, err = command("-")
    assert out == reply(model, "añ\nb") + "\n"
    assert "\n5 prompt tokens" in err


def test_an_argument_loses_its_byte_order_mark_too(command):
    assert "\n2 prompt tokens" in command("\ufeffab").err


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("utf-16", "NUL bytes"), ("utf-16-le", "NUL bytes"), ("cp1252", "is not valid UTF-8")],
)
def test_another_encoding_is_refused(command, pipe, encoding, message):
    pipe("añb".encode(encoding))
    with pytest.raises(SystemExit, match=f"{message}.*; save it as UTF-8"):
        command("-")


def test_endless_or_closed_input_is_refused(command, monkeypatch):
    with open("/dev/zero") as endless:
        for stdin, message in (endless, "larger than the limit of 16 MiB"), (None, "closed"):
            monkeypatch.setattr(sys, "stdin", stdin)
            with pytest.raises(SystemExit, match=f"standard input is {message}"):
                command("-")


def test_a_prompt_far_past_the_context_is_not_tokenised_whole(model):
    lengths = []

    def encode(text, **options):
        lengths.append(len(text))
        return TOKENIZER.encode(text, **options)

    with pytest.raises(Refusal, match="far more than 64 tokens, and the model's context of 64"):
        prompts.encode("it", "a" * 10**6, SimpleNamespace(encode=encode), model.config, chat=False)
    assert sum(lengths) < 10**5


def test_a_long_prompt_that_fits_is_tokenised_whole():
    config = SimpleNamespace(max_position_embeddings=70001, vocab_size=256)
    assert prompts.encode("it", "a" * 70000, TOKENIZER, config, chat=False) == [64] * 70000


@pytest.mark.parametrize(
    ("cache", "message"),
    [
        ([], "prompt 1 can never fit: .* there is room for"),
        (["--cache-tokens", "64"], "prompt 1 can never fit: .* there is room for 64;"),
        (["--cache-tokens", str(10**13)], r"cache of 10{12} tokens needs .* GiB holds \d+; lower"),
    ],
)
def test_a_cache_beyond_memory_is_refused(command, folder, device, cache, message):
    edit(folder / "config.json", max_position_embeddings=10**13)
    with pytest.raises(SystemExit, match=message):
        command("a", "--max-new-tokens", str(10**12), *cache, device=device)


def test_weights_beyond_memory_are_refused(command, folder, device):
    edit(folder / "config.json", intermediate_size=2**34)
    with pytest.raises(SystemExit, match=r"the weights of .* GiB, and the free memory is .* GiB"):
        command("a", device=device)


def test_the_chat_template_applies_unless_turned_off(command, model, folder):
    template = "<{{ messages[0].content }}>{% if add_generation_prompt %}:{% endif %}"
    (folder / "chat_template.jinja").write_text(template)
    out, err = command("Hello")
    assert out == reply(model, "<Hello>:") + "\n"
    assert "with its chat template" in err
    assert command("Hello", "--no-chat-template").out == reply(model, "Hello") + "\n"


@pytest.mark.parametrize("template", ["{% if %}", "{{ messages[0].content + 1 }}"])
def test_a_chat_template_that_fails_is_named(command, folder, template):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(SystemExit, match=r"the chat template fails: .*--no-chat-template"):
        command("Hello")


@pytest.mark.parametrize("number", [int, float])
def test_any_stop_token_ends_the_reply_unprinted(command, model, folder, number):
    tokens = generation.greedy(model, TOKENIZER.encode("Hello"), 12)
    edit(folder / "generation_config.json", eos_token_id=[999, number(tokens[5])])
    out, err = command("Hello")
    assert out == printable(TOKENIZER.decode(tokens[: tokens.index(tokens[5])])) + "\n"
    assert "was cut" not in err


@pytest.mark.parametrize("value", [1.0, "2", True, [1, 2.5], [[1]]], ids=json.dumps)
def test_a_stop_token_of_another_type_is_refused(command, folder, value):
    edit(folder / "generation_config.json", eos_token_id=value)
    with pytest.raises(SystemExit, match=re.escape(f"eos_token_id is {json.dumps(value)}; exp")):
        command("a")


def test_damaged_generation_settings_are_not_passed_over(command, folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": 1,}')
    with pytest.raises(SystemExit, match=r"generation_config\.json.* not a valid JSON"):
        command("a")


def test_a_model_that_fails_as_it_runs_gets_no_traceback(command, model, monkeypatch):
    monkeypatch.setattr(type(model), "forward", lambda *_, **__: torch.empty(2**60))
    with pytest.raises(SystemExit, match=r"cannot run .*: RuntimeError: .*allocate"):
        command("a")


def test_a_reply_ends_with_the_context(command, model):
    out, err = command("a" * (CONTEXT - 3))
    assert out == reply(model, "a" * (CONTEXT - 3), 3) + "\n"
    assert "cut at 3 tokens by the end of the model's context" in err


def test_a_seed_repeats_a_sample(command, device):
    def sample(*seed):
        return command("Hello", "--temperature", "2", *seed, device=device).out

    assert sample("--seed", "1") == sample("--seed", "1") != sample("--seed", "2")
    assert sample() != sample()


@pytest.mark.gpu
@pytest.mark.parametrize(("saved", "used"), [("float32", "bfloat16"), ("float16", "float16")])
def test_the_gpu_is_the_default(command, folder, saved, used):
    edit(folder / "config.json", dtype=saved)
    _, err = command("Hello", "a", "bc", device=None)
    assert f"in {used} on {torch.cuda.get_device_name()}" in err
    assert "8 prompt tokens, 36 new" in err
    with pytest.raises(SystemExit, match="float32 needs --device cpu"):
        command("Hello", "--dtype", "float32", device=None)


def test_without_a_gpu_it_says_why(command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "on the CPU, since PyTorch sees no GPU" in command("a", device=None).err
    with pytest.raises(SystemExit, match="cannot use --device cuda: PyTorch sees no GPU"):
        command("a", device="cuda")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a", ""], "prompt 2 is empty"),
        (["\udcff"], "prompt 1 is not valid UTF-8"),
        (["a" * CONTEXT], "prompt 1 has 64 tokens, and the model's context of 64"),
        (["a", "a" * 9, "--cache-tokens", "16"], "prompt 2 can never fit: .* 20 .*--cache-tokens"),
        (["a", "--model", "./no-such-folder"], "no-such-folder is not a folder"),
    ],
)
def test_a_bad_request_is_refused(command, arguments, message):
    with pytest.raises(SystemExit, match=message):
        command(*arguments)


@pytest.mark.parametrize(
    "option",
    ["--max-new-tokens=0", "--cache-tokens=x", "--temperature=nan", "--top-p=0", "--seed=-1"],
)
def test_a_bad_number_gets_the_usage(command, capsys, option):
    with pytest.raises(SystemExit, match="2"):
        command("a", option)
    assert f"argument {option.partition('=')[0]}:" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model_type", "message"),
    [
        ("t5", "its type is t5, an encoder-decoder"),
        ("bloom", "its type is bloom, which uses ALiBi"),
        ("mamba", "its type is mamba, which has state-space"),
        ("qwen3_next", "its type is qwen3_next, which has state-space, linear"),
        ("bert", "its type is bert. The supported types are gemma, "),
    ],
)
def test_another_type_of_model_is_refused(command, folder, model_type, message):
    transformers.AutoConfig.for_model(model_type).save_pretrained(folder)
    with pytest.raises(SystemExit, match=message):
        command("a")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type is dynamic"),
        ({"use_bidirectional_attention": True}, "sets use_bidirectional_attention"),
        ({"is_causal": False}, "sets is_causal"),
        ({"head_dim": 100}, "head dimension is 100"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised with awq"),
        ({"num_hidden_layers": 3}, "missing or of the wrong shape, such as model.layers.2"),
        ({"intermediate_size": 56}, "wrong shape, such as model.layers.0.mlp"),
        ({"num_hidden_layers": 0}, "its num_hidden_layers is 0; expected an integer from 1"),
        ({"num_hidden_layers": 10**9}, "its num_hidden_layers is 1000000000; expected"),
        ({"model_type": "gpt2", "n_layer": -1}, "its n_layer is -1; expected"),
        ({"num_attention_heads": 0}, "its num_attention_heads is 0; expected"),
        ({"head_dim": 16.0}, "its head_dim is 16.0; expected an integer"),
        ({"num_key_value_heads": 3}, "its num_key_value_heads is 3; expected a divisor"),
        ({"model_type": "mistral", "sliding_window": -1}, "its sliding_window is -1; expected"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "its num_experts_per_tok is 9"),
        ({"model_type": "qwen3_moe", "num_experts_per_tok": 0}, "its num_experts_per_tok is 0"),
        ({"vocab_size": 8}, "prompt 1 has token 64, and the model knows 8"),
        ({"model_type": "unheard_of"}, "its type is unheard_of. The supported types"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "a.B"}}, "its type is own. The"),
        ({"model_type": "mixtral", "intermediate_size": 20}, "intermediate_size is 20"),
        ({"model_type": "qwen3_moe", "moe_intermediate_size": 20}, "moe_intermediate_size is 20"),
    ],
)
def test_a_setting_that_would_give_wrong_text_is_refused(command, folder, changes, message):
    edit(folder / "config.json", **changes)
    with pytest.raises(SystemExit, match=message):
        command("a")


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("config.json", "has no config.json"),
        ("*.safetensors", "cannot load .*model.safetensors"),
        ("tokenizer*", "tokenizer"),
    ],
)
def test_a_missing_file_is_named(command, folder, pattern, message):
    for path in folder.glob(pattern):
        path.unlink()
    with pytest.raises(SystemExit, match=message):
        command("a")


def test_a_tokenizer_made_of_nothing_is_refused(command, folder):
    shutil.rmtree(folder)
    generation.config("qwen2").save_pretrained(folder)
    with pytest.raises(SystemExit, match="has no tokenizer files"):
        command("a")


def test_without_transformers_it_names_the_extra(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SystemExit, match=r"pagewarp\[generate\]"):
        command("a")


def start(model, **environment):
    options = ["--model", model, "--device", "cpu", "--max-new-tokens", "100000", "Hello"]
    return subprocess.Popen(
        [sys.executable, "-m", "pagewarp", "generate", *options],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | environment,
        # A test runner in the background passes on that SIGINT is ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


@pytest.mark.parametrize("cause", [signal.SIGINT, signal.SIGPIPE])
def test_an_interrupt_or_a_closed_pipe_ends_it_quietly(folder, cause):
    edit(folder / "config.json", max_position_embeddings=100000)
    with start(folder, PYTHONIOENCODING="ascii") as process:
        assert process.stdout.read(20)
        if cause == signal.SIGINT:
            process.send_signal(cause)
        else:
            process.stdout.close()
        assert process.wait(60) == 128 + cause
        assert process.stderr.read().strip().endswith(b"on the CPU")


def test_a_name_that_cannot_be_fetched_gets_no_traceback():
    with start("nobody/nothing", HF_HUB_OFFLINE="1") as process:
        out, err = process.communicate()
    assert (process.returncode, out) == (1, b"")
    assert err.startswith(b"pagewarp generate: cannot load nobody/nothing: ")
    assert b"Traceback" not in err


def pieces(tokenizer, prompt, tokens):
    request, result = Request(prompt, len(tokens)), []
    reader = Reply(request, tokenizer)
    for token in tokens:
        request.output.append(token)
        result.append(reader.read())
    return result


def test_a_character_is_held_until_it_is_whole():
    tokens = TOKENIZER.encode("aé😀ñ")[:-1]
    assert pieces(TOKENIZER, [1], tokens) == ["a", "", "é", "", "", "", "😀", "\ufffd"]


def test_a_word_keeps_the_space_that_it_would_lose_alone():
    words = ["<unk>", "<s>", "</s>", "▁", "▁a", "<0xC3>", "<0xA9>"]
    tokenizer = transformers.LlamaTokenizer({word: n for n, word in enumerate(words)}, [])
    assert tokenizer.decode([4]) == "a"
    assert "".join(pieces(tokenizer, [4], [4, 3, 3, 4, 5, 6, 5, 6, 4])) == " a   aéé a"


def test_a_later_reply_waits_its_turn():
    first, second = Request([1], 2, output=[64]), Request([1], 1, output=[66])
    stream = io.StringIO()
    printer = Printer([Reply(first, TOKENIZER, "1:"), Reply(second, TOKENIZER, "2:")], stream)
    printer.update()
    assert stream.getvalue() == "1:a"
    first.output.append(65)
    printer.update()
    assert stream.getvalue() == "1:ab\n2:c\n"


def test_the_benchmark_runs_with_a_toy_model():
    script = Path(__file__).parents[3] / "benchmarks" / "llama.py"
    table = subprocess.check_output([sys.executable, script, "--tiny"], text=True)
    assert len(re.findall(r"\| (?:Prefill|Decode)(?: \| [\d,]+){3} \|", table)) == 4
