"""A model that was asked to run on pagewarp, and would not, says so."""

import pytest
import torch
import transformers
from transformers import AutoModel

from support.small_models import config_of, models, tokens

pytestmark = pytest.mark.filterwarnings("error:.*pagewarp")

IDLE = [
    ("attn_implementation", "xlnet"),
    ("attn_implementation", "mamba"),
    ("experts_implementation", "llama4_text"),
    ("experts_implementation", "jetmoe"),
]


def no_effect(option, model):
    return pytest.warns(UserWarning, match=f'{option}="pagewarp" has no effect on {model}:')


@pytest.mark.parametrize("way", ["from_config", "from_pretrained", "constructor", "setter"])
@pytest.mark.parametrize(("option", "model_type"), IDLE)
def test_a_model_that_would_never_call_pagewarp_warns(tmp_path, option, model_type, way):
    model = transformers.AutoModelForCausalLM.from_config(config_of(model_type))
    model.save_pretrained(tmp_path)
    asked = {option: "pagewarp"}
    ask = {
        "from_config": lambda: transformers.AutoModelForCausalLM.from_config(model.config, **asked),
        "from_pretrained": lambda: type(model).from_pretrained(tmp_path, **asked),
        "constructor": lambda: type(model)(config_of(model_type, **asked)),
        "setter": lambda: getattr(model, f"set_{option}")(**asked),
    }
    with no_effect(option, type(model).__name__) as caught:
        ask[way]()
    assert sum("pagewarp" in str(warning.message) for warning in caught) == 1


def test_a_model_without_experts_says_so_in_the_log(caplog, monkeypatch):
    monkeypatch.setattr(transformers.logging.get_logger(), "handlers", [caplog.handler])
    with caplog.at_level("WARNING", "transformers"):
        AutoModel.from_config(config_of("llama"), experts_implementation="pagewarp")
    assert "has no effect on LlamaModel" in caplog.text


def llava(text, **options):
    vision = config_of("clip_vision_model", image_size=8, patch_size=4)
    config = transformers.LlavaConfig(vision_config=vision, text_config=config_of(text))
    return AutoModel.from_config(config, **options)


def test_a_part_without_experts_is_no_cause_to_warn():
    model = llava("mixtral", attn_implementation="pagewarp", experts_implementation="pagewarp")
    assert model.language_model.config._experts_implementation == "pagewarp"


def test_a_tower_that_is_only_named_after_the_experts_is_no_cause_to_warn():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    text = config_of("qwen3_vl_moe_text", rope_parameters=rope).to_dict()
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config={"depth": 1})
    with torch.device("meta"):
        model = AutoModel.from_config(config, experts_implementation="pagewarp")
    assert model.visual.config._experts_implementation == "pagewarp"


def test_the_part_that_would_never_call_pagewarp_is_named():
    with no_effect("attn_implementation", "XLNetModel"):
        llava("xlnet", attn_implementation="pagewarp")


def test_a_request_for_one_part_that_it_drops_warns():
    model = llava("jetmoe")
    with no_effect("experts_implementation", "LlavaModel"):
        model.set_experts_implementation({"text_config": "pagewarp"})


def test_experts_that_a_quantiser_replaces_warn():
    model = models("gpt_oss", "cpu")[0]
    settings = transformers.Mxfp4Config()
    for layer in model.model.layers:
        layer.mlp.experts = transformers.integrations.Mxfp4GptOssExperts(model.config)
    with no_effect("experts_implementation", "GptOssForCausalLM"):
        transformers.quantizers.AutoHfQuantizer.from_config(settings).postprocess_model(model)


def test_a_model_that_is_switched_to_pagewarp_packs():
    ours, switched, _ = models("gpt_oss", "cpu")
    switched.set_attn_implementation("pagewarp")
    switched.set_experts_implementation("pagewarp")
    ids = tokens("cpu", 1, 6)
    places = ids.new_tensor([[0, 1, 2, 3, 0, 1]])
    assert switched(ids, position_ids=places).logits.equal(ours(ids, position_ids=places).logits)


def test_a_part_with_attention_code_of_its_own_is_named_and_gets_its_mask():
    with no_effect("attn_implementation", "BloomModel"):
        torch.manual_seed(0)
        ours = llava("bloom", attn_implementation="pagewarp").eval()
    torch.manual_seed(0)
    eager = llava("bloom", attn_implementation="eager").eval()
    ids, mask = tokens("cpu", 1, 4), torch.tensor([[1, 0, 1, 1]])
    assert ours(ids, attention_mask=mask)[0].equal(eager(ids, attention_mask=mask)[0])


def test_a_layer_that_a_model_picks_from_its_own_table_is_named():
    vision = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = config_of("git", vision_config=vision | {"image_size": 8, "patch_size": 4})
    with no_effect("attn_implementation", "GitSelfAttention"):
        AutoModel.from_config(config, attn_implementation="pagewarp")
