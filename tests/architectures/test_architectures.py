"""Every architecture of transformers gives eager attention's results, or is refused by name.

One that cannot be made small, or that has attention code of its own, is skipped. The summary lists
the refusals as expected failures.
"""

import copy
import re
import warnings
from unittest.mock import patch

import pytest
import torch
from torch.utils._pytree import tree_leaves
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import pagewarp
import pagewarp.integrations.transformers
from shrunk import ROWS, TOKENS, candidate_inputs, small_models

MASKS = {
    "full": None,
    "padded": [range(TOKENS), range(3, TOKENS), range(TOKENS - 4)],
    "gaps": [range(TOKENS), [0, 1, 4, 5, 6, 8, 9, 10], [1, 2, 4, 5, 9]],
}


def mask_of(rows):
    return rows and torch.tensor([[int(i in row) for i in range(TOKENS)] for row in rows])


def results(model, inputs):
    """The model's outputs at real tokens, and the gradients of a random sum of them."""
    torch.manual_seed(0)  # Some models draw which patches they keep.
    model.zero_grad()
    mask, outputs = inputs.get("attention_mask"), []
    output = model(**copy.deepcopy(inputs))
    if isinstance(output, dict):  # Some models return attention's weights unasked.
        output = [x for name, x in output.items() if not name.endswith("attentions")]
    for x in tree_leaves(output):
        if isinstance(x, torch.Tensor) and x.is_floating_point() and x.requires_grad:
            is_text = mask is not None and x.shape[:2] == (ROWS, TOKENS)
            outputs.append((x[mask.bool()] if is_text else x).flatten())
    values = torch.cat(outputs)
    values = values[values.isfinite()]
    values.backward(torch.randn(len(values), generator=torch.Generator().manual_seed(0)))
    gradients = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    return values.detach(), torch.cat(gradients)


def first_that_runs(model, mask):
    for inputs in candidate_inputs(model, mask):
        try:
            expected = results(model, inputs)
        except Exception:
            continue
        if all(x.isfinite().all() for x in expected):
            return inputs, expected
    return None, None


@pytest.mark.parametrize("model_type", MODEL_MAPPING_NAMES)
def test_an_architecture(model_type):
    warnings.simplefilter("ignore")
    for eager in small_models(model_type):
        if not eager._can_set_attn_implementation():
            pytest.skip("it has attention code of its own")
        if first_that_runs(eager, None)[0]:
            break
    else:
        pytest.skip("it cannot be made small, or takes none of the inputs")
    ours = copy.deepcopy(eager)
    ours.set_attn_implementation("pagewarp")

    refusals, compared = {}, 0
    for name, rows in MASKS.items():
        inputs, expected = first_that_runs(eager, mask_of(rows))
        if inputs is None or (rows and "attention_mask" not in inputs):
            continue
        with patch.object(pagewarp, "attention", wraps=pagewarp.attention) as attention:
            try:
                got = results(ours, inputs)
            except (ValueError, NotImplementedError) as error:
                if not re.search("^pagewarp does not support|has no backward pass", str(error)):
                    raise
                refusals.setdefault(str(error), []).append(name)
                continue
        compared += attention.called
        for kind, a, b in zip(("outputs", "gradients"), got, expected, strict=True):
            assert (a - b).norm() <= 1e-3 * b.norm(), f"{kind}, {name}"
    if refusals:
        pytest.xfail("; ".join(f"{', '.join(names)}: {why}" for why, names in refusals.items()))
    if not compared:
        pytest.skip("it has no attention that these inputs reach")
