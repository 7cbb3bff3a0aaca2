"""What SGLang's configuration of a model says of its attention, before the model is built."""

from typing import Any

LLAMA_4 = "Llama4ForConditionalGeneration", "Llama4ForCausalLM"
_WITH_IMAGE_RANGES = ("Gemma3ForConditionalGeneration",)


def chunk_of(config: Any) -> int:
    """The chunk of the layers that `use_irope`, or 0. Other models set that flag and have none."""
    is_chunked = config.is_local_attention_model or config.hf_config.architectures[0] in LLAMA_4
    return config.attention_chunk_size or 0 if is_chunked else 0


def has_image_ranges(config: Any) -> bool:
    """Whether the tokens of an image see each other. In most models they are causal."""
    return bool(config.is_multimodal) and config.hf_config.architectures[0] in _WITH_IMAGE_RANGES
