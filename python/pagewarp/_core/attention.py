"""`pagewarp.attention`."""

from typing import Any

from torch import Tensor

from pagewarp._core import packing
from pagewarp._core.mask import Mask


# The body is generated from the table of options, which the signature must match.
@packing.attending
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: tuple[int, int] = (-1, -1),
    chunk: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    page_table: Tensor | None = None,
    max_seqlen_q: int = 0,
    shared_prefix_len: int = 0,
    batch_invariant: bool = False,
    plan: Tensor | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    sm_margin: int = 0,
    validate: bool = False,
    deterministic: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    tree_mask: Tensor | None = None,
    tree_keys: int = 0,
    block_indices: Tensor | None = None,
    block_size: int = 0,
    prefixes: Tensor | None = None,
    mask: Mask | None = None,
    alibi_slopes: Tensor | None = None,
    dropout: float = 0.0,
    dropout_seed: Tensor | None = None,
) -> Any:
    """Computes softmax(scale * q k^T) v for each sequence of a batch.

    Offsets, lengths and tables are int32 and lie on the device of `q`. A GPU call does not read
    them on the host, so it can be captured in a CUDA graph and replayed with other contents. It
    divides long sequences among the SMs by itself (split-KV), and uses programmatic dependent
    launch (PDL) to start while the kernel before it ends.

    Gradients flow to `q`, `k`, `v` and `sinks`, from the output and from the LSE.

    Args:
        q: Dense [batch, tokens, heads, dim], or packed [tokens, heads, dim] with `cu_seqlens_q`.
            bfloat16 or float16, or float32 on the CPU. With FP8 keys, 16-bit or float8_e4m3fn.
        k: Dense [batch, tokens, kv_heads, dim], packed [tokens, kv_heads, dim] with
            `cu_seqlens_k`, or paged [pages, page_size, kv_heads, dim] with `page_table`.
            In the type of `q`, or float8_e4m3fn. `kv_heads` divides `heads` (GQA or MQA).
            If a paged cache has a width that is no multiple of 8, `q` and the result have it
            rounded up, with zeros in the added columns.
        v: As `k`, with a width of its own. For latent attention (MLA), a view of the first columns
            of a `k` that is wider than 256, with at most 64 left over.
        causal: Hides the keys after a query's position. The last query sits on the last key.
        window: How many keys a query sees before and after its position. -1 is unbounded.
        chunk: If positive, a query sees only its own chunk of this many keys.
        scale: Multiplies the logits. The default is 1 / sqrt(dim).
        softcap: If positive, a logit x becomes softcap * tanh(x / softcap).
        sinks: [heads], float32 or as `q`. A logit that only joins the softmax's sum.
        cu_seqlens_q: [batch + 1] offsets of the packed queries.
        cu_seqlens_k: [batch + 1] offsets of the packed keys. With pages, it only gives lengths.
        seqused_q: [batch] queries in use. The others come out as rows that see no key.
        seqused_k: [batch] keys in use, counting the left pad.
        cache_leftpad: [batch] slots to skip before the first key.
        cache_batch_idx: [batch] row of a dense cache, or of `page_table`, to read.
        page_table: [rows, pages per row] page ids. Entries that no query needs are not followed.
        max_seqlen_q: A hint that no sequence has more queries, or 0. With packed `q` it lets a
            batch of decoding rows skip a launch. A wrong value costs only time.
        shared_prefix_len: This many keys at the start of every sequence lie in the same pages,
            which are then read once for the whole batch.
        batch_invariant: A token gets the same bits whatever else is in the batch, however it is
            stored, and in prefill as in decoding.
        plan: From `pagewarp.plan`. It saves time, and never changes a result.
        out: Where to write the result. Every row is written.
        return_lse: Also returns each row's log-sum-exp, in float32 and to base e.
        sm_margin: SMs to leave free for other kernels.
        validate: Synchronises, and refuses a bad length, offset or page id. The CPU always does.
        deterministic: Sums the gradient of `q` in a fixed order, as all else always is. It is also
            on under `torch.use_deterministic_algorithms(True)`.
        qv: As `q`, with the width of `v`, for MLA with `k` up to 64 wide. The scores become
            q k^T + qv v^T, and the default scale counts both widths.
        q_descale: With FP8 keys, what `q` is multiplied by: float32 on the device of `q`, with one
            element or [batch, kv_heads].
        k_descale: The same for `k`.
        v_descale: The same for `v`.
        tree_mask: int64 [batch, tokens], or [tokens] if `q` is packed. A clear bit i of a query's
            word hides the i-th of its sequence's last `tree_keys` keys, on top of the other masks.
        tree_keys: 1 to 64, or 0 for as many as the sequence has queries, up to 64.
        block_indices: For block-sparse attention: int32 [batch, tokens, kv_heads or 1, top], or
            without the batch if `q` is packed. A query sees only the blocks that it lists, on top
            of the other masks. -1 names none.
        block_size: Block b is this many of the sequence's slots, from b * block_size on, counting
            the left pad.
        prefixes: From `pagewarp.find_prefixes`, on this step's page table. A batch of decoding
            rows then reads each shared prefix once.
        mask: Any mask, from `pagewarp.make_mask`, on top of the other masks. Like the next two, it
            does not go with latent attention, FP8 queries, `tree_mask` or `block_indices`.
        alibi_slopes: float32 [heads] or [batch, heads], for ALiBi. After any softcap, a logit loses
            its head's slope times the distance from its key to its query's position. It must not
            require a gradient.
        dropout: The probability with which a weight is dropped after the softmax. The others are
            divided by 1 - dropout, and the LSE stays as without. It does not go with FP8.
        dropout_seed: One int64 on the device of `q`. The same seed gives the same pattern on every
            back end. By default it is drawn from PyTorch's generator for that device.

    Returns:
        `out`, shaped as `q` with the width of `v`, or `(out, lse)`. `lse` is
        [batch, heads, tokens], or [heads, tokens] if `q` is packed. A row that sees no key is 0,
        and its LSE is -inf or the sink's logit. FP8 queries give bfloat16.

    Raises:
        ValueError: The call is refused. The message names the argument, and nothing was written.
        NotImplementedError: From the backward pass of a call with `page_table`,
            `cache_batch_idx`, `qv`, `tree_mask`, `block_indices`, FP8 or a width over 512, and
            from a double backward.
    """
