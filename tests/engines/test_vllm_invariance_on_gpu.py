"""`VLLM_BATCH_INVARIANT` on a GPU, in CUDA graphs, over several segments of keys.

The flag replaces PyTorch's kernels for the rest of the process, so run this file alone.
"""

import tiny_models
from test_vllm_invariance import assert_same_in_every_phase
from test_vllm_sparse_on_gpu import pytestmark, serving  # noqa: F401


def test_decoding_has_the_bits_of_any_prefill(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    tiny_models.save("llama", tmp_path)
    longer = {"hf_overrides": {"max_position_embeddings": 8192}}
    with serving(tmp_path, attention_backend="PAGEWARP", **longer) as engine:
        assert_same_in_every_phase(engine, tiny_models.prompts(700, 3000), 20)
