"""Every architecture that uses transformers' attention interface gives eager attention's results.

One that adds a bias to its logits must be refused by name, and the summary lists it as an expected
failure. One is skipped if it has no such layer, needs another package, or cannot be made small or
fed. `overrides.py` and `recipes.py` are the places to cure the last two.
"""

import inspect
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
from packaging.version import Version
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedModel
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import pagewarp
import pagewarp.integrations.transformers
from inputs import ROWS, TOKENS, Inputs, candidates, padding_masks, tower_candidates
from recipes import PARTS, RECIPES, padded_variants
from shrunk import built, small_models
from support.blind_rows import same_blind_rows
from support.same_choices import SameChoices
from support.small_models import PRECISION

Results = dict[str, Tensor]
Run = Callable[[PreTrainedModel], Results]
BIAS = re.compile("^pagewarp does not support (position_bias|an additive bias that is no mask)")
TOWERS = {"get_image_features": "pixel_", "get_audio_features": ("input_features", "input_values")}
# Eager attention's own gradients in float32 are further than 0.001 from those in float64.
ILL_CONDITIONED = ("pp_doclayout_v4",)
# In bfloat16 these are chaotic: rounding the weights alone moves the gradients by tenths.
NEED_FLOAT16 = "gemma4_unified", "gemma4_unified_text", "xclip"
CHOOSERS = {"phimoe": [Tensor.max]}  # What a router has in place of `topk`.
# Without an `attention_mask` its eager attention is not causal, unlike its other back ends.
NEEDS_A_MASK = ("moshi",) if Version(transformers.__version__) < Version("5.27") else ()


def may_use_the_interface(model_type: str) -> bool:
    """A model that is made of others may have no attention code itself."""
    folder = Path(transformers.__file__).parent / "models" / model_type_to_module_name(model_type)
    sources = (path.read_text("utf-8") for path in folder.glob("modeling_*.py"))
    return any(re.search(r"ALL_ATTENTION_FUNCTIONS|AutoModel\w*\.from_config", s) for s in sources)


def cast(model: PreTrainedModel, device: str, dtype: torch.dtype) -> None:
    """`to` would drop the imaginary part of Llama 4's rotary table."""
    model.to(device)._apply(lambda x: x.to(dtype) if x.is_floating_point() else x)


def on(model: PreTrainedModel, inputs: Inputs) -> Inputs:
    def moved(x: Tensor) -> Tensor:
        return x.to(model.device, model.dtype if x.is_floating_point() else None, copy=True)

    return tree_map_only(Tensor, moved, inputs)


def trained(inputs: Inputs, real: Tensor | None, model: PreTrainedModel) -> Results:
    """The model's outputs at real tokens, and the gradients of a random sum of them."""
    torch.manual_seed(0)  # Some models draw which patches they keep.
    model.zero_grad()
    inputs = on(model, inputs)
    output, outputs = inputs.pop("call", type(model).__call__)(model, **inputs), []
    if isinstance(output, dict):  # Some models return attention's weights unasked.
        output = [x for name, x in output.items() if not name.endswith("attentions")]
    for x in tree_leaves(output):
        if isinstance(x, Tensor) and x.is_floating_point() and x.requires_grad:
            x = x.cpu()
            if real is not None and x.shape[:2] in (real.shape, (ROWS, real.shape[1] + 1)):
                # VideoPrism ends a text with a token of its own.
                x = x[pad(real, (0, x.shape[1] - real.shape[1]), value=1).bool()]
            outputs.append(x.flatten().float())
    values = torch.cat(outputs)
    values = values.where(values.abs() < 1e30, 0)  # Some logits are masked.
    values.backward(torch.randn(len(values), generator=torch.Generator().manual_seed(0)))
    weights = (each for each in model.parameters() if each.is_floating_point())
    gradients = [(0 * x.detach() if x.grad is None else x.grad).flatten().cpu() for x in weights]
    return {"outputs": values.detach(), "gradients": torch.cat(gradients).float()}


@torch.no_grad()
def decoded(ids: Tensor, real: Tensor, model: PreTrainedModel) -> Results:
    """A prompt, then two more tokens from its cache, then one."""
    taken = inspect.signature(model.forward).parameters
    name, cache, outputs = "cache" if "cache" in taken else "past_key_values", None, []
    for first, last in (0, TOKENS - 3), (TOKENS - 3, TOKENS - 1), (TOKENS - 1, TOKENS):
        inputs = on(model, {"input_ids": ids[:, first:last], "attention_mask": real[:, :last]})
        output = model(**inputs, **{name: cache}, use_cache=True)
        cache = output[name]
        outputs.append(output.last_hidden_state)
    return {"outputs": torch.cat(outputs, 1).float().cpu()[real.bool()]}


def cases(model: PreTrainedModel, inputs: Inputs) -> Iterator[tuple[str, Run]]:
    for name, part in PARTS.get(model.config.model_type, {}).items():
        yield name, partial(trained, part, None)
    ones = {"attention_mask": torch.ones(ROWS, TOKENS, dtype=torch.long)}
    full = inputs | ones if model.config.model_type in NEEDS_A_MASK else inputs
    yield "full", partial(trained, full, None)
    if model.config.model_type in RECIPES:
        for name, padded in padded_variants(inputs):
            yield name, partial(trained, padded, padded.get("attention_mask"))
        return
    if "attention_mask" not in inspect.signature(model.forward).parameters:
        return
    for name, real in padding_masks(inputs):
        masks = {"attention_mask": real}
        if model.config.model_type == "diffusion_gemma":  # Its decoder reads the text's cache.
            canvas = inputs["decoder_input_ids"].shape[1]
            masks["decoder_attention_mask"] = pad(real, (0, canvas), value=1)
        yield name, partial(trained, inputs | masks, real)
        if set(inputs) == {"input_ids"}:
            yield f"{name}, from a cache", partial(decoded, inputs["input_ids"], real)
    if set(inputs) == {"input_ids"}:
        draw = torch.rand(ROWS, 1, TOKENS, TOKENS, generator=torch.Generator().manual_seed(0))
        additive = torch.where(draw + torch.eye(TOKENS) > 0.5, 0, -torch.inf)
        yield "4D", partial(trained, inputs | {"attention_mask": additive}, None)


def if_it_runs(run: Callable[[], Results], failures: list[Exception]) -> Results | None:
    try:
        results = run()
    except Exception as error:
        failures.append(error)
        return None
    if all(x.isfinite().all() and x.any() for x in results.values()):
        return results
    failures.append(ArithmeticError("eager attention's results are 0 or not finite"))
    return None


def tower_cases(model: PreTrainedModel, inputs: Inputs) -> Iterator[tuple[str, Run]]:
    """Images and sound on their own, for a model that is run without them."""
    for method, prefixes in TOWERS.items():
        if hasattr(model, method) and not any(name.startswith(prefixes) for name in inputs):
            runs = (partial(trained, each, None) for each in tower_candidates(model, method))
            if run := next((run for run in runs if if_it_runs(partial(run, model), [])), None):
                yield method, run


def has_the_interface(model: PreTrainedModel) -> bool:
    kinds = {base for layer in model.modules() for base in type(layer).__mro__}
    methods = (inspect.unwrap(vars(kind)["forward"]) for kind in kinds if "forward" in vars(kind))
    return any("ALL_ATTENTION_FUNCTIONS" in method.__code__.co_names for method in methods)


def small_model_and_inputs(model_type: str) -> tuple[PreTrainedModel, Inputs]:
    """Found on the CPU, where an index out of range does no lasting harm."""
    failures: list[Exception] = []
    for model in small_models(model_type, failures):
        if not has_the_interface(model):
            pytest.skip("none of its layers uses the attention interface")
        recipe = RECIPES.get(model.config.model_type)
        for inputs in [recipe(model.config)] if recipe else candidates(model):
            if if_it_runs(partial(trained, inputs, None, model), failures):
                return model, inputs
    if isinstance(failures[0] if failures else None, ImportError):
        pytest.skip(f"{model_type} needs another package: {failures[0].msg.split('.')[0].strip()}")
    pytest.skip(f"{model_type} cannot be made small, or fed: {failures[:1]!r:.200}")


@pytest.mark.parametrize("model_type", list(filter(may_use_the_interface, MODEL_MAPPING_NAMES)))
def test_an_architecture(device: str, model_type: str) -> None:
    """Within 0.001 in float32. In 16 bits, within twice eager attention's own error more."""
    warnings.simplefilter("ignore")
    dtype = PRECISION[device]
    if dtype == torch.bfloat16 and model_type in NEED_FLOAT16:
        dtype = torch.float16
    exact, inputs = small_model_and_inputs(model_type)
    runs = dict(cases(exact, inputs)) | dict(tower_cases(exact, inputs))
    try:
        ours, plain = built(exact.config, "pagewarp"), None
    except ValueError as error:
        if not str(error).endswith("which has attention code of its own"):
            raise
        pytest.skip("it has attention code of its own")
    ours.load_state_dict(exact.state_dict())
    if device != "cpu":
        runs = {name: run for name, run in runs.items() if if_it_runs(partial(run, exact), [])}
    if dtype != torch.float32 or model_type in ILL_CONDITIONED:
        plain = built(exact.config, "eager")
        plain.load_state_dict(exact.state_dict())
        cast(plain, device, dtype)
        cast(exact, device, dtype)
        cast(exact, device, torch.float64 if dtype == torch.float32 else torch.float32)
    blind_rows = same_blind_rows(model_type)
    cast(ours, device, dtype)

    compared, refusals = False, []
    for name, run in runs.items():
        choices = SameChoices(*CHOOSERS.get(model_type, ())) if plain else nullcontext()
        with choices, blind_rows:
            expected = if_it_runs(partial(run, exact), [])
        with choices, blind_rows:
            rough = plain and if_it_runs(partial(run, plain), [])
        if not expected or (plain and not rough):
            continue
        with choices, patch.object(pagewarp, "attention", wraps=pagewarp.attention) as attention:
            try:
                got = run(ours)
            except ValueError as error:
                if not BIAS.match(str(error)):
                    raise
                refusals.append(f"{name}: {error}")
                continue
        compared |= attention.called
        for kind, right in (expected if attention.called else {}).items():
            bound = 1e-3 * right.norm() + (2 * (rough[kind] - right).norm() if rough else 0)
            assert float((got[kind] - right).norm() / bound) <= 1, f"{kind}, {name}"
    if refusals:
        pytest.xfail(refusals[0])
    if not compared:
        pytest.skip("it has no attention that these inputs reach in this type")
