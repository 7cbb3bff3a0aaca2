"""Watches each layer's call for work that the back end has no need to do, or to ask SGLang for."""

from contextlib import contextmanager
from unittest.mock import patch

from sglang.srt.model_executor.runner import get_is_capture_mode
from sglang.srt.model_executor.runner_utils.prefill_graph import is_in_full_prefill_graph
from sglang.srt.runtime_context import get_schedule, get_spec
from torch.utils._python_dispatch import _disable_current_modes

from pagewarp.integrations.sglang import layer as calls
from pagewarp.integrations.sglang.backend import PagewarpBackend


def check_prefill(backend, batch, call):
    if is_in_full_prefill_graph():
        assert call["max_seqlen_q"] == 0  # Other batches will replay it.
        return
    assert call["max_seqlen_q"] == batch.extend_seq_lens.max()
    if get_schedule().page_size < 16 and not backend._is_latent:
        assert (call["page_table"] is None) == (not batch.extend_prefix_lens.any())


def check_speculation(backend, batch, call):
    mode, spec = batch.forward_mode, get_spec()
    if not mode.is_decode():
        assert call["max_seqlen_q"] == spec.speculative_num_draft_tokens
    if spec.speculative_algorithm == "NGRAM":
        return
    if spec.speculative_eagle_topk == 1:
        assert call["tree_mask"] is None
    if get_schedule().page_size == 1 and backend.forward_metadata.window_table is None:
        assert call["page_table"] is backend.req_to_token_pool.req_to_token
    if not get_is_capture_mode():
        assert (batch.seq_lens_cpu is None) == get_schedule().launches_before_result
        if mode.is_target_verify():
            drafts = spec.speculative_num_draft_tokens
            assert len(batch.spec_info.custom_mask) == batch.batch_size * drafts**2


def check_call(backend, layer, batch, call, q, result):
    mode = batch.forward_mode
    if mode.is_extend_without_speculative():
        check_prefill(backend, batch, call)
    elif get_spec().speculative_algorithm:
        check_speculation(backend, batch, call)
    if call["cache_batch_idx"] is not None:  # The scheduler must leave the table alone.
        assert backend.shared_read_ends(mode).name == "POST_REPLAY"
    elif mode.is_decode():
        assert backend.shared_read_ends(mode).name == "IN_REPLAY"
    if mode.is_decode() and not backend._is_latent:
        assert call["slot_mapping"] is not None  # The same call writes the cache.
    if batch._attn_output is not None:
        assert result.data_ptr() == batch._attn_output.data_ptr()
    if backend._is_latent and layer.tp_k_head_num == 1:
        assert q.shape[-1] == layer.v_head_dim
        assert call["qv"].data_ptr() == q.data_ptr()


@contextmanager
def watched():
    """Yields the names of the modes that it has checked."""
    forward, modes = PagewarpBackend.forward, set()

    def checked(backend, q, k, v, layer, forward_batch, *others, **options):
        with patch.object(calls, "append_and_attend", wraps=calls.append_and_attend) as attention:
            result = forward(backend, q, k, v, layer, forward_batch, *others, **options)
        attention.assert_called_once()
        with _disable_current_modes():  # Or a graph would record it.
            check_call(backend, layer, forward_batch, attention.call_args.kwargs, q, result)
        modes.add(forward_batch.forward_mode.name)
        return result

    with patch.object(PagewarpBackend, "forward", checked):
        yield modes
