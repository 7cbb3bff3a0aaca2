"""SGLang's `pagewarp` back end."""

from functools import partial
from typing import Any

import torch
from sglang.kernels.ops.speculative.spec_tree import TreeMaskMode
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend, SharedReadEnds
from sglang.srt.layers.attention.verify_mask import VerifyMask
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.runtime_context import get_exec, get_spec
from sglang.srt.speculative.eagle_utils import default_tree_mask_mode
from torch import Tensor

from pagewarp.integrations.sglang import alibi, images, latent, support, traits
from pagewarp.integrations.sglang.layer import append, attend, paged
from pagewarp.integrations.sglang.steps import GraphBuffers, Requests, Step, tree_words

_WINDOW = IdSpaceKind.SLIDING_WINDOW
# Without lengths on the host, a table is gathered at full width. For rows of more pages than this,
# a large batch would move hundreds of megabytes a step.
_MAX_UNCUT_PAGES = 2**15
_MIN_FAST_PAGE = 16  # Prefill is slower over smaller pages than over packed keys.


class PagewarpBackend(AttentionBackend):
    """`draft` is (index, steps) for the back end of one step of a draft model's decoding."""

    forward_metadata: Step  # SGLang sets it to None on a rank without requests.
    requires_eager_metadata = True  # A table is cut to the longest length that the host knows.

    def __init__(self, runner: Any, draft: tuple[int, int] | None = None) -> None:
        support.check(runner)
        latent.keep_joined_if_needed(runner)
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.req_to_token_pool = runner.req_to_token_pool
        self.runner_ids = runner.runner_ids
        self.kv_cache_dtype = runner.kv_cache_dtype
        self._requests = Requests(
            runner.req_to_token_pool.req_to_token,
            runner.page_size,
            partial(self.runner_ids.ids_in, _WINDOW) if self.kv_layers.routes_to(_WINDOW) else None,
        )
        self._is_latent = runner.use_mla_backend
        self._is_invariant = get_exec().deterministic.enable_deterministic_inference
        self._chunk = traits.chunk_of(runner.model_config)
        self._slopes = alibi.slopes_of(runner.model)
        self._has_images = traits.has_image_ranges(runner.model_config)
        if self._has_images:
            images.keep_out_of_graphs()
        self._draft = draft
        self._branches = get_spec().speculative_eagle_topk or 1
        self._verifies_trees = support.has_trees(runner)
        self._runner = runner
        # Only with a draft model must the host wait for lengths. It has them anyway without one.
        has_draft_model = not (runner.spec_algorithm.is_none() or runner.spec_algorithm.is_ngram())
        self._speculates_in_place = has_draft_model and self._requests.is_page_table
        self.needs_cpu_seq_lens = (
            not self._requests.is_page_table and self._requests.pages_in_row > _MAX_UNCUT_PAGES
        )
        self._verify_mask = None
        if has_draft_model:
            # No batch fits, so each gets a mask of its own, whatever its number of drafts.
            nothing = self._requests.req_to_token.new_empty(0, dtype=torch.bool)
            self._verify_mask = VerifyMask(nothing, TreeMaskMode.QLEN_ONLY, 0, self._verifies_trees)

    @property
    def verify_mask(self) -> VerifyMask | None:
        """Asks for no columns for the context, which also admits SGLang's kernel for chains."""
        return self._verify_mask

    def shared_read_ends(self, fm: Any) -> SharedReadEnds:
        """When a scheduler that runs ahead may write `req_to_token` again."""
        return SharedReadEnds.POST_REPLAY if self._is_in_place(fm) else super().shared_read_ends(fm)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self._decode_buffers = GraphBuffers(self._requests, max_bs, max_num_tokens)

    def init_prefill_cuda_graph_state(self, *, max_num_tokens: int, max_req_slots: int) -> None:
        self._prefill_buffers = GraphBuffers(self._requests, max_req_slots, 0)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self.forward_metadata = step = self._describe(forward_batch)
        if forward_batch.forward_mode.is_extend_without_speculative():
            # Not for a graph, which would keep what held at its capture.
            queries, lengths = forward_batch.extend_seq_lens_cpu, forward_batch.seq_lens_cpu
            step.longest_query = max(queries or (0,))
            step.is_whole = lengths is not None and lengths.tolist() == queries
            if self._has_images:
                step.images = images.of_prefill(forward_batch, step)
        self.init_forward_metadata_in_graph(forward_batch)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        is_prefill = forward_batch.forward_mode.is_extend_without_speculative()
        if is_prefill and in_capture and not hasattr(self, "_prefill_buffers"):
            # SGLang's wrappers of back ends do not pass on init_prefill_cuda_graph_state. All
            # prefill graphs have one batch size, so the first capture tells it as well.
            self._prefill_buffers = GraphBuffers(self._requests, forward_batch.batch_size, 0)
        buffers = self._prefill_buffers if is_prefill else self._decode_buffers
        self.forward_metadata = buffers.hold(self._describe(forward_batch))

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        slots = forward_batch.out_cache_loc
        if self._requests.to_window_slots is not None and slots is not None:
            if self._draft is not None:
                index, steps = self._draft
                slots = slots[index::steps].contiguous()
            self._window_slots = self._requests.to_window_slots(slots)

    def update_verify_buffers_to_fill_after_draft(
        self, spec_info: Any, cuda_graph_bs: int | None
    ) -> None:
        """SGLang may describe a batch on another stream, before the draft has made its tree."""
        if (step := self.forward_metadata) and step.tree_mask is not None:
            step.tree_mask.copy_(self._tree(spec_info, step))

    def _describe(self, batch: Any) -> Step:
        size, mode = batch.batch_size, batch.forward_mode
        rows, lengths = batch.req_pool_indices[:size], batch.seq_lens[:size]
        longest = self._requests.req_to_token.shape[1]
        if batch.seq_lens_cpu is not None and size:
            longest = int(batch.seq_lens_cpu[:size].max())
        in_place = self._is_in_place(mode)
        describe = partial(self._requests.step, rows, in_place=in_place)

        if mode.is_target_verify():
            drafts = batch.spec_info.draft_token_num
            step = describe(lengths + drafts, longest + drafts, drafts)
            if self._verifies_trees:
                step.tree_mask = self._tree(batch.spec_info, step)
            return step
        if mode.is_draft_extend_v2():  # A graph's replay comes without extend_seq_lens.
            return describe(lengths, longest, batch.spec_info.num_tokens_per_req)
        if not mode.is_decode_or_idle():
            return describe(lengths, longest, batch.extend_seq_lens[:size])
        if self._draft is not None:
            index, steps = self._draft
            return self._requests.draft_step(
                rows, lengths, longest, self._branches, steps, index, in_place=in_place
            )
        return describe(lengths, longest, 1)

    def _is_in_place(self, mode: Any) -> bool:
        """Other steps cut a copy to the host's lengths.

        That is one launch, while a table with rows to pick costs the host time in every layer, and
        holds the scheduler back until the last one.
        """
        return self._speculates_in_place and (
            mode.is_target_verify() or mode.is_draft_extend_v2() or self._draft is not None
        )

    def _tree(self, spec_info: Any, step: Step) -> Tensor:
        # SGLang asks the outermost back end for the layout, and a wrapper may not pass ours on.
        drafts, asked = step.longest_query, self._runner.attn_backend.verify_mask
        full = (default_tree_mask_mode() if asked is None else asked.mode) == TreeMaskMode.FULL_MASK
        return tree_words(spec_info.custom_mask, step.lengths - drafts, drafts, covers_context=full)

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
        q_rope: Tensor | None = None,
        k_rope: Tensor | None = None,
        **others: object,
    ) -> Tensor:
        for name, value in others.items():
            if value is not None and value is not False:
                raise ValueError(f"pagewarp does not support the layer's argument {name}")
        if not self._is_latent and (q_rope is not None or k_rope is not None):
            raise ValueError("pagewarp does not support q_rope and k_rope without a latent cache")
        step, page_size = self.forward_metadata, self._requests.page_size
        out = forward_batch._attn_output  # If there is one, SGLang copies any other result into it.
        if out is not None and out.dtype != q.dtype:
            out = None
        pool = self.kv_layers.read(layer.layer_id)
        k_cache = paged(pool.key(), page_size)
        if not self._is_latent:
            v_cache = paged(pool.value(), page_size)
        elif layer.qk_head_dim == k_cache.shape[-1]:
            v_cache = k_cache[..., : layer.v_head_dim]
            v = None if k is None else k[..., : layer.v_head_dim]
        elif not latent.may_expand(forward_batch):  # The model has a rule of its own.
            raise ValueError(
                "pagewarp does not support latent keys that are expanded into heads after a cached "
                "prefix, in a prefill graph or under deterministic inference. "
                "Choose another --attention-backend."
            )
        else:  # Whole prompts, expanded into heads. The model has stored their latent rows.
            assert k is not None
            assert v is not None
            return attend(layer, q, k, v, step, None, sinks=sinks, out=out)

        table, slots = step.table, forward_batch.out_cache_loc
        if step.window_table is not None and self.kv_layers.plays(layer.layer_id, _WINDOW):
            table, slots = step.window_table, self._window_slots[: len(slots)]
        is_latent = self._is_latent
        over = partial(
            attend,
            layer,
            q,
            causal=layer.attn_type == AttentionType.DECODER,
            chunk=self._chunk if layer.use_irope else 0,
            sinks=sinks,
            out=out,
            batch_invariant=self._is_invariant,
            alibi_slopes=self._slopes.get(layer),
        )
        if not save_kv_cache or k is None or v is None:
            return over(k_cache, v_cache, step, table, is_latent=is_latent, q_rope=q_rope)
        if is_latent:
            append(layer, k, v, k_cache, v_cache, slots, is_latent=True, k_rope=k_rope)
            return over(k_cache, v_cache, step, table, is_latent=True, q_rope=q_rope)
        # Only here is `k` sure to be what the cache holds: a kernel that rotates and stores keys
        # may leave it unrotated.
        has_all_keys = step.is_whole and k.dtype == k_cache.dtype
        if has_all_keys and page_size < _MIN_FAST_PAGE and not self._is_invariant:
            append(layer, k, v, k_cache, v_cache, slots)
            return over(k, v, step, None)
        return over(k_cache, v_cache, step, table, new=(k, v, slots))

    forward_decode = forward_extend
