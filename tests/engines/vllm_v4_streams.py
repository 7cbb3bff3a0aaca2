"""PyTorch in place of the TileLang kernels that mix DeepSeek-V4's residual streams in vLLM."""

from torch.nn import functional
from vllm.model_executor.kernels.mhc.torch import mhc_pre_delayed_torch


def install(patch):
    for name, stand_in in {
        "mhc_pre_broadcast_tilelang": first_mix,
        "mhc_fused_post_pre_tilelang_reuse_residual": next_mix,
        "mhc_post_tilelang": spread,
        "hc_head_fused_kernel_tilelang": last_mix,
    }.items():
        patch.setattr(f"vllm.models.deepseek_v4.nvidia.model.{name}", stand_in)


def blend(shares, streams):
    return (shares[..., None] * streams).sum(1).to(streams.dtype)


def mix(streams, *parameters, norm_weight, norm_eps, **_):
    post, comb, _, shares = mhc_pre_delayed_torch(streams, *parameters)
    x = functional.rms_norm(blend(shares, streams), norm_weight.shape, norm_weight, norm_eps)
    return streams, post, comb, x


def first_mix(x, weight, *parameters, **named):
    streams = x[:, None].expand(-1, weight.shape[1] // x.shape[1], -1)
    return mix(streams, weight, *parameters, **named)


def next_mix(x, streams, post, comb, *parameters, **named):
    return mix(spread(x, streams, post, comb), *parameters, **named)


def spread(x, streams, post, comb):
    return (post * x[:, None] + comb.mT @ streams.float()).to(x.dtype)


def last_mix(streams, weight, scale, base, rms_eps, eps):
    x = functional.rms_norm(streams.flatten(1).float(), weight.shape[1:], None, rms_eps)
    return blend((x @ weight.T * scale + base).sigmoid() + eps, streams)
