"""What `grouped_mm` cannot do with packed weights is refused by name, and nothing is written."""

import re
from dataclasses import replace

import pytest
import torch

import pagewarp
from support.experts import Stored, random_layer
from support.packed_products import random_product


def refused(message):
    return pytest.raises(ValueError, match=f"^{re.escape(message)}")


def by_columns(matrix):
    return matrix.T.contiguous().T


def interleaved(b):
    return replace(b, interleaved=True)


# The format, the argument, what becomes of it, and the message. M is 34, and b is [5, 288, 160].
SPOILED = [
    ("int4", "a", lambda a: a.expand(5, -1, -1), "a has shape [5, 34, 160]; expected [M, 160]"),
    ("int4", "a", lambda a: a[:, :128], "a has shape [34, 128]; expected [M, 160], since b is"),
    ("int4", "a", lambda a: a[:1].expand(2**24 + 1, -1), "a has 16777217 rows; expected 0 to"),
    ("int4", "a", lambda a: a.half(), "a has dtype float16; expected bfloat16 with quantised"),
    ("int4", "a", by_columns, "a has stride 34 on its last axis; expected 1"),
    ("int4", "a", lambda a: a.new_zeros(34, 168)[:, 1:161], "a starts at address"),
    ("int4", "a", lambda a: a.new_zeros(34, 164)[:, :160], "a has stride 164 on axis 0; expected"),
    ("int4", "b", interleaved, "activation is none; expected swiglu_interleaved, or a b that"),
    ("int4", "b", lambda b: replace(b, format="mxfp4"), "b has shape"),
    ("fp8-block", "b", interleaved, "b is interleaved; expected the gates first"),
    ("fp8-block", "b", lambda b: replace(b, scale=None), "b.scale is absent"),
    ("int4", "offs", lambda _: None, "offs is absent; expected shape [5], the groups of b"),
    ("int4", "offs", lambda offs: offs[:4], "offs has shape [4]; expected shape [5], the groups"),
    ("int4", "offs", lambda offs: offs.long(), "offs has dtype int64; expected int32"),
    ("int4", "bias", lambda bias: bias[:, :144], "bias has shape [5, 144]; expected [5, 288]"),
    ("int4", "bias", lambda bias: bias.half(), "bias has dtype float16; expected float32 or"),
    ("int4", "bias", lambda bias: bias.to("meta"), "bias is on meta"),
    ("int4", "activation", lambda _: "geglu", "activation is 'geglu'; expected one of"),
    ("mxfp4", "activation", lambda _: "swiglu_interleaved", "activation is swiglu_interleaved;"),
    ("int4", "activation", lambda _: "swiglu", "out has shape [34, 288]; expected [34, 144]"),
    ("int4", "out_dtype", lambda _: torch.float32, "out_dtype is torch.float32; expected None or"),
    ("int4", "accumulate", lambda _: True, "accumulate is set; expected False with quantised"),
    ("int4", "sm_margin", lambda _: -1, "sm_margin is -1; expected 0 or more"),
    ("int4", "out", lambda out: out.float(), "out has dtype float32; expected bfloat16 with"),
    ("int4", "out", by_columns, "out has stride 34 on its last axis; expected 1"),
    ("int4", "out", lambda out: out[:1].expand(34, -1), "out has shape [34, 288] and strides"),
]


@pytest.mark.parametrize(("format", "name", "spoil", "message"), SPOILED)
def test_arguments(device, format, name, spoil, message):
    product = random_product(device, format, bias=torch.float32)
    given = product.arguments() | {"out": product.blank_out().tensor}
    with refused(message):
        pagewarp.grouped_mm(**given | {name: spoil(given.get(name))})
    assert given["out"].isnan().all()


@pytest.mark.parametrize("format", ["plain", "mxfp4", "int4"])
def test_the_first_half_of_interleaved_weights_is_not_their_gates(device, format):
    product = random_product(device, format, activation="swiglu_interleaved")
    with pytest.raises(ValueError, match=r"^activation is '?swiglu'?; expected '?swiglu_inter"):
        product.run(activation="swiglu")


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((2, 48, 32), "b has 48 features (N); expected a multiple of 32 from 32 to 131072"),
        ((2, 32, 24), "a has 24 columns (K); expected a multiple of 16 from 16 to 65536"),
        ((1025, 32, 16), "offs has 1025 groups; expected 1 to 1024"),
        ((0, 32, 16), "offs has 0 groups; expected 1 to 1024"),
    ],
)
def test_shapes_that_only_packing_takes(device, shape, message):
    b = Stored.random("fp8-block", shape, None, 1, 0).to(device).packed()
    a = torch.zeros(4, shape[2], dtype=torch.bfloat16, device=device)
    with refused(message):
        pagewarp.grouped_mm(a, b, offs=a.new_zeros(shape[0], dtype=torch.int32))


def test_the_layer_takes_no_transpose():
    layer = random_layer("cpu", "int4")
    with refused("down is a TransposedExperts; expected a tensor, or what pack_experts returns"):
        layer.run(down=layer.down.packed().mT)


@pytest.mark.gpu
def test_what_only_a_gpu_refuses():
    product = random_product("cuda", "int4", bias=torch.float32)
    elsewhere = random_product("cpu", "int4", bias=torch.float32)
    given = elsewhere.arguments() | {"out": elsewhere.blank_out().tensor}
    for name in "b", "offs", "bias", "out":
        with refused(f"{name} is on the CPU; expected CUDA device 0"):
            product.run(**{name: given[name]})
    with refused("sm_margin is 1000"):
        product.run(sm_margin=1000)
