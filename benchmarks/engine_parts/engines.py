"""What differs between vLLM and SGLang, as far as it is known without importing either."""

from typing import Any, NamedTuple


class Engine(NamedTuple):
    name: str
    runner: str  # The module of its `Runner`.
    backend: str  # The `attention_backend` that picks pagewarp.
    plugin_group: str  # Of pagewarp's entry point.
    plugin_variable: str  # It lists the plugins that may load, of all the engine's groups.
    environment: dict[str, str]  # Each gives way to the user's own setting.
    # Arguments of its Python class: always, for each use of the card, and for a shape.
    options: dict[str, Any]
    own_card: dict[str, Any]
    shared_card: dict[str, Any]
    random_weights: dict[str, Any]

    @property
    def sides(self) -> tuple[str, str]:
        return f"stock {self.name}", f"{self.name} with pagewarp"


_SHAPE = {"dtype": "bfloat16", "skip_tokenizer_init": True}
VLLM = Engine(
    name="vLLM",
    runner="engine_parts.vllm_runner",
    backend="PAGEWARP",
    plugin_group="vllm.general_plugins",
    plugin_variable="VLLM_PLUGINS",
    environment={
        "VLLM_LOGGING_LEVEL": "WARNING",  # It still says which parts pagewarp leaves to vLLM.
        # The scheduler then has all of a load before its first step, and both sides batch alike.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        # It would compile for minutes. The first round compiles only what the loads need.
        "VLLM_DEEP_GEMM_WARMUP": "skip",
    },
    options={"max_num_seqs": 128, "max_num_batched_tokens": 8192},
    # vLLM would fill the card, and the check needs room for a prompt's logits.
    own_card={"gpu_memory_utilization": 0.9},
    # Once the cache has a size, the fraction is only what must be free when an engine starts.
    shared_card={"kv_cache_memory_bytes": 10 * 2**30, "gpu_memory_utilization": 0.1},
    # Naming the class makes each worker import our loader too.
    random_weights={
        **_SHAPE,
        "load_format": "redrawn",
        "worker_extension_cls": "engine_parts.vllm_weights.Embeddings",
    },
)
SGLANG = Engine(
    name="SGLang",
    runner="engine_parts.sglang_runner",
    backend="pagewarp",
    plugin_group="sglang.srt.plugins",
    plugin_variable="SGLANG_PLUGINS",
    environment={"SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0"},  # As for vLLM.
    options={"max_running_requests": 128, "chunked_prefill_size": 8192, "log_level": "warning"},
    own_card={},
    # The tokens are 10 GiB of llama-8b's cache. The fraction is of what is free at the start, and
    # the other side's memory counts against it.
    shared_card={"max_total_tokens": 160 * 2**10, "mem_fraction_static": 0.95},
    random_weights={**_SHAPE, "load_format": "dummy"},
)
ENGINES = {"vllm": VLLM, "sglang": SGLANG}
