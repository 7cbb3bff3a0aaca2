"""Every member of the C++ struct is an option everywhere: in C, the binding, Python and the CPU.

A new option needs a case in `EFFECTS`, or a bad value in `REFUSED` if it changes no result.
"""

import inspect
import pickle
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import pagewarp
from pagewarp import _library
from pagewarp._core import ops, packing
from pagewarp._core.options import OPTIONS, Group, in_groups
from support import gradients
from support.cases import DESCALES, Call, Case
from support.masks import MaskSpec
from support.memory import int32, random_qkv, same_bits

ROOT = Path(__file__).parents[4]
TABLE = {option.name: option for option in in_groups(Group.COMMON, Group.UNCOMMON, Group.FLEX)}


def block(path, opening):
    """The code from `opening` to the closing brace at the start of a line, without comments."""
    code = re.sub(r"//[^\n]*|/\*.*?\*/", "", (ROOT / path).read_text(), flags=re.DOTALL)
    return code[code.index(opening) + len(opening) :].partition("\n}")[0]


def members(path, opening):
    declarations = block(path, opening).split(";")[:-1]
    return [re.search(r"(\w+)\s*(=.*|\{.*)?$", x, re.DOTALL)[1] for x in declarations]


MEMBERS = members("include/pagewarp/attention.hpp", "struct AttentionArgs {")
STRUCT_OPTIONS = {*MEMBERS} - {"q", "k", "v", "out", "lse"}
# C has neither a pair nor an optional.
IN_C = {"window": ["window_left", "window_right"], "scale": ["has_scale", "scale"]}

DENSE = Case(((5, 40), (5, 40)), queries="dense", keys="dense")
PACKED = Case(((5, 40), (3, 20)))
PAGED = replace(PACKED, keys=16)
SPARE = replace(PACKED, queries="dense", keys="dense", spare=2)
TREE = replace(PACKED, tree=True, tree_keys=23)
FP8 = replace(PAGED, fp8="all", descales="heads")
EFFECTS = {
    "cu_seqlens_q": PACKED,
    "cu_seqlens_k": PACKED,
    "seqused_q": SPARE,
    "seqused_k": SPARE,
    "cache_leftpad": replace(SPARE, left_pad=3),
    "cache_batch_idx": replace(SPARE, batch_idx=True),
    "page_table": PAGED,
    "causal": replace(DENSE, causal=True),
    "window": replace(DENSE, window=(7, 2)),
    "chunk": replace(DENSE, chunk=16),
    "scale": replace(DENSE, scale=0.3),
    "softcap": replace(DENSE, softcap=1.5),
    "sinks": replace(DENSE, sinks="float32"),
    "qv": replace(PACKED, heads=(4, 1), widths=(192, 128), latent="separate"),
    "tree_mask": replace(TREE, tree_keys=0),
    "tree_keys": TREE,
    **dict.fromkeys(("block_indices", "block_size"), replace(PACKED, blocks=(8, 2, 2))),
    **dict.fromkeys(DESCALES, FP8),
    "mask": replace(DENSE, mask=MaskSpec()),
    "alibi_slopes": replace(DENSE, alibi="heads"),
    **dict.fromkeys(("dropout", "dropout_seed"), replace(DENSE, dropout=0.25)),
}
REFUSED = {
    "sm_margin": -1,
    "max_seqlen_q": -1,
    "shared_prefix_len": -1,
    "plan": torch.zeros(3, dtype=torch.int32),
    "prefixes": torch.zeros(3, dtype=torch.int32),
}
# The CPU always does what these ask for. Each has a test of its own below.
ALWAYS_ON_THE_CPU = {"validate", "batch_invariant"}


def test_the_c_struct_has_every_member():
    ours = members("include/pagewarp/pagewarp.h", "typedef struct pagewarp_attention_args {")
    assert {*ours} == {"size", *(part for name in MEMBERS for part in IN_C.get(name, [name]))}


@pytest.mark.parametrize("name", MEMBERS)
def test_the_c_abi_translates(name):
    body = block("src/abi/attention.cpp", "AttentionArgs from_c(const pagewarp_attention_args*")
    values = dict(re.findall(r"\.(\w+) = (.*)", body))
    assert re.findall(r"\bargs\.(\w+)", values[name]) == IN_C.get(name, [name])


def test_the_table_has_every_member():
    assert {*TABLE} == STRUCT_OPTIONS | {"deterministic", "return_lse"}
    rows = block("python/binding/attention_options.hpp", "kOptions =")
    pairs = re.findall(r'"(\w+)",\s*&AttentionArgs::(\w+)', rows)
    assert sorted(pairs) == sorted((name, name) for name in STRUCT_OPTIONS)


def test_the_public_function_takes_and_describes_every_option():
    names = [*inspect.signature(pagewarp.attention, follow_wrapped=False).parameters]
    assert {*names} == {"q", "k", "v", "out", *TABLE}
    described = inspect.getdoc(pagewarp.attention).partition("Args:")[2].partition("Returns:")[0]
    assert re.findall(r"^    (\w+):", described, re.MULTILINE) == names
    assert pickle.loads(pickle.dumps(pagewarp.attention)) is pagewarp.attention


@pytest.mark.parametrize(
    ("change", "name"), [({"newer": 0}, "newer"), ({"chunk": 1}, "chunk"), ({}, "softcap")]
)
def test_a_signature_that_differs_from_the_table_is_refused(change, name):
    def documented(q, k, v, *, out=None):
        pass

    defaults = pagewarp.attention.__kwdefaults__
    documented.__kwdefaults__ = {key: defaults[key] for key in defaults if key != name} | change
    with pytest.raises(_library.OutOfDate, match=f" in {name}$"):
        packing.attending(documented)


def test_an_unknown_option_raises():
    q, k, v = random_qkv((1, 2, 2, 8), (1, 2, 2, 8), "cpu")
    for call in (
        lambda: pagewarp.attention(q, k, v, casual=True),
        lambda: packing.common(q, k, v, casual=True),
        lambda: packing.uncommon(casual=True),
        lambda: packing.new_tokens(casual=True),
        lambda: packing.flex(q, casual=True),
        lambda: ops.arguments(q=q, k=k, v=v, casual=True),
    ):
        with pytest.raises(TypeError, match="unexpected keyword argument 'casual'"):
            call()
    with pytest.raises(TypeError, match="unexpected keyword argument 'window'"):
        ops.arguments(ops.common_attention, q=q, k=k, v=v, window=(1, 1))


@pytest.mark.parametrize("option", OPTIONS, ids=lambda option: option.name)
def test_an_option_is_packed_at_its_place_in_the_schema(option):
    arguments = {name: object() for name in option.arguments()}
    values = (*arguments.values(),)
    given = {option.name: values if len(values) > 1 else values[0]}
    given |= dict.fromkeys("qkv") if option.group == Group.COMMON else {}
    if option.group == Group.FLEX:
        given = {"q": None, "dropout_seed": torch.zeros(1)}
        given.setdefault(option.name, pagewarp.Mask(*values) if len(values) > 1 else values[0])
    packed = getattr(packing, Group(option.group).name.lower())(**given)
    operators = ops.common_attention, ops.attention, ops.append_and_attend, ops.flex_attention
    operator = operators[option.group]
    assert packed == ops.arguments(operator, **given)[-len(packed) :]


def test_every_option_has_a_case():
    assert {*EFFECTS, *REFUSED, *ALWAYS_ON_THE_CPU} == STRUCT_OPTIONS


@pytest.mark.parametrize("name", EFFECTS)
def test_an_option_has_its_effect(device, name):
    """The result is the reference's, and without the option it is another or is refused."""
    call = Call(EFFECTS[name], device)
    out, _ = call.check()
    try:
        without = call.run(**{name: TABLE[name].default}, validate=True)
    except ValueError:
        return
    assert not same_bits(without, out)


@pytest.mark.parametrize("name", [name for name in EFFECTS if not EFFECTS[name].fp8])
def test_the_backward_pass_honours_an_option_or_refuses_it(device, name):
    barring = {"tree_keys": "tree_mask", "block_size": "block_indices"}.get(name, name)
    if not TABLE[barring].no_backward:
        gradients.check(EFFECTS[name], device)
        return
    call = Call(EFFECTS[name], device)
    out = call.run(q=call.arguments["q"].detach().requires_grad_())
    with pytest.raises(NotImplementedError, match=f"with a {barring} .*has no backward pass"):
        out.backward(torch.ones_like(out))


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_value_of_a_hint_is_refused(device, name):
    value = REFUSED[name].to(device) if torch.is_tensor(REFUSED[name]) else REFUSED[name]
    with pytest.raises(ValueError, match=rf"^{name}\b.*expected"):
        Call(PAGED, device).run(**{name: value})


def test_validate(device):
    with pytest.raises(ValueError, match=r"^seqused_k\[1\] is 999"):
        Call(PAGED, device).run(seqused_k=int32([40, 999], device), validate=True)


def test_batch_invariant(device):
    q, k, v = random_qkv((3, 1, 4, 64), (3, 3000, 2, 64), device)
    alone = pagewarp.attention(q[:1], k[:1], v[:1], batch_invariant=True)
    assert same_bits(pagewarp.attention(q, k, v, batch_invariant=True)[:1], alone)
