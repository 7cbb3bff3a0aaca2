"""Turns a prompt's text into tokens, and refuses one that the model cannot take."""

from typing import Any

from pagewarp._messages import Refusal


def encode(label: str, text: str, tokenizer: Any, config: Any, *, chat: bool) -> list[int]:
    """With `chat`, the text is a user's turn in the tokenizer's template. `label` names it."""
    if not text:
        raise Refusal(f"{label} is empty")
    try:
        text.encode()
        if chat:
            turn = {"role": "user", "content": text}
            text = tokenizer.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
    except UnicodeEncodeError:
        raise Refusal(f"{label} is not valid UTF-8") from None
    except Exception as error:  # A template is a program, and may raise anything.
        raise Refusal(f"the chat template fails: {error}; try --no-chat-template") from error

    # A template writes the special tokens itself.
    tokens: list[int] = tokenizer.encode(text, add_special_tokens=not chat)
    if not tokens:
        raise Refusal(f"{label} has no tokens")
    if len(tokens) >= (context := config.max_position_embeddings):
        raise Refusal(
            f"{label} has {len(tokens)} tokens, and the model's context of {context} "
            f"has room for {context - 1} and a reply"
        )
    if max(tokens) >= config.vocab_size:
        raise Refusal(f"{label} has token {max(tokens)}, and the model knows {config.vocab_size}")
    return tokens
