"""`VLLM_BATCH_INVARIANT` on a GPU, in CUDA graphs, over several segments of keys.

The flag replaces PyTorch's kernels for the rest of the process, so run this file alone.
"""

import tiny_models
from test_vllm_invariance import generate
from test_vllm_sparse_on_gpu import pytestmark, serving  # noqa: F401


def test_decoding_has_the_bits_of_any_prefill(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    tiny_models.save("llama", tmp_path)
    longer = {"hf_overrides": {"max_position_embeddings": 8192}}
    other, prompt = tiny_models.prompts(700, 3000)
    with serving(tmp_path, attention_backend="PAGEWARP", **longer) as engine:
        answer, decoded, _ = generate(engine, [other, prompt], 20)
        text = prompt + answer[:-1]
        _, after_a_prefix, cached = generate(engine, [text], 1)
        assert engine.reset_prefix_cache()
        _, whole, _ = generate(engine, [text], 1)
    assert cached
    assert decoded == after_a_prefix == whole
