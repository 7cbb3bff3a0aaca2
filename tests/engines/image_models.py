"""A random Gemma 3 with its processor, prompts with images, and what transformers makes of them."""

import re
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import safetensors.torch
import tokenizers
import torch
import transformers

import tiny_models

NEWLINES = ["\n" * count for count in range(1, 5)]
MARKS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
WORDS = [*map(str, range(tiny_models.VOCABULARY)), *MARKS.values(), *NEWLINES]
BEGIN, END, IMAGE, BREAK = map(WORDS.index, (*MARKS.values(), "\n\n"))
SIDE, TOKENS = 16, 16  # An image's pixels along an edge, and its tokens.
IMAGE_TEXT = [BREAK, BEGIN, *[IMAGE] * TOKENS, END, BREAK]
PIXELS = transformers.Gemma3ImageProcessor(size={"height": SIDE, "width": SIDE})


def save(folder, **tower):
    """As `tiny_models.save`, with changes to the vision `tower`.

    A windowed layer lies between two full ones.
    """
    text = tiny_models.SIZES | {
        "vocab_size": len(WORDS),
        "head_dim": 32,
        "query_pre_attn_scalar": 8,
        "sliding_window": 20,
        "num_hidden_layers": 3,
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
    }
    vision = {"hidden_size": 64, "intermediate_size": 64, "image_size": SIDE, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text,
        vision_config=vision | {"num_hidden_layers": 1, "num_attention_heads": 2},
        mm_tokens_per_image=TOKENS,
        boi_token_index=BEGIN,
        eoi_token_index=END,
        image_token_index=IMAGE,
    )
    config.vision_config.update({"vision_use_head": False, **tower})
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    )
    with torch.no_grad():
        model.model.multi_modal_projector.mm_input_projection_weight.normal_(std=0.1)  # It was 0.
        embeddings = model.get_input_embeddings().weight
        embeddings *= 0.2  # They are the head too, and an answer would repeat the last token.
        embeddings[IMAGE] = 0  # So that no answer has it.
        model.model.language_model.norm.weight.fill_(4)
    model.save_pretrained(folder)
    # The engines know the tower's weights by their published names, which transformers has dropped.
    file = folder / "model.safetensors"
    weights = safetensors.torch.load(file.read_bytes())
    published = {
        re.sub(r"vision_tower\.(?!vision_model)", r"\g<0>vision_model.", name): weight
        for name, weight in weights.items()
    }
    safetensors.torch.save_file(published, file)

    words = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, unk_token="0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), extra_special_tokens=MARKS
    )
    tokenizer.add_tokens(NEWLINES)
    transformers.Gemma3Processor(PIXELS, tokenizer, image_seq_length=TOKENS).save_pretrained(folder)
    return model.double().eval()


@dataclass
class Prompt:
    short: list[int]  # With one token for each image, as a user gives it.
    images: list[np.ndarray]

    @staticmethod
    def of(*parts):
        """A part is a count of text tokens, or an image's name. Like parts have like contents."""
        prompt = Prompt([], [])
        for part in parts:
            if isinstance(part, int):
                prompt.short += tiny_models.prompts(32 + part)[0][32:]
            else:
                generator = np.random.default_rng(list(part.encode()))
                prompt.short.append(BEGIN)
                prompt.images.append(generator.integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8))
        return prompt

    @property
    def tokens(self):
        return [
            each for token in self.short for each in (IMAGE_TEXT if token == BEGIN else [token])
        ]

    @property
    def pixels(self):
        return PIXELS(self.images, return_tensors="pt").pixel_values if self.images else None

    @property
    def spans(self):
        """Each image's first and last position."""
        runs = groupby(enumerate(self.tokens), lambda pair: pair[1])
        firsts = [next(run)[0] for token, run in runs if token == IMAGE]
        return [(first, first + TOKENS - 1) for first in firsts]

    def for_vllm(self):
        images = {"multi_modal_data": {"image": self.images}} if self.images else {}
        return {"prompt_token_ids": self.short, **images}

    def shown_to(self, model, causally=False):
        """`model` as a function of tokens that begin with this prompt's."""

        def forward(tokens):
            kinds = torch.zeros_like(tokens) if causally else (tokens == IMAGE).long()
            pixels = self.pixels.double() if self.images else None
            return model(tokens, pixel_values=pixels, token_type_ids=kinds)

        return forward


# The last has the first's cached tokens, which end inside an image.
PROMPTS = [
    Prompt.of(22, "cat", 30, "dog", 3),
    Prompt.of(9),
    Prompt.of(1, "owl", 1, "cat", 2),
    Prompt.of(22, "cat", 4),
    Prompt.of(22, "cat", 1),
]
