"""Plain-PyTorch versions of the CPU kernels that vLLM's PyPI (CUDA) wheel lacks.

With them that wheel serves a small model on a machine without a GPU. Active only
with VLLM_TARGET_DEVICE=cpu. Tied to vllm 0.33.0; plain attention only, causal or not, and
drafts without probabilities (n-gram and the like).
"""

import os
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import gelu, scaled_dot_product_attention


def spans(ends: Tensor) -> list[tuple[int, int, int]]:
    """Return (request, first row, end row) from cumulative row counts."""
    return [(i, a, b) for i, (a, b) in enumerate(pairwise([0, *ends.tolist()]))]


def slot_mapping(query_start_loc: Tensor, positions: Tensor, block_table: Tensor, out: Tensor, block_size: int) -> None:
    counts = query_start_loc.diff().long()
    request = torch.repeat_interleave(torch.arange(len(counts)), counts)
    at = positions[: len(request)]
    out[: len(request)] = block_table[request, at // block_size] * block_size + at % block_size


def write_kv(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *_: object, **__: object
) -> None:
    size = key_cache.shape[2]
    rows = (slots >= 0).nonzero().squeeze(1)
    block, offset = slots[rows] // size, slots[rows] % size
    key_cache[block, :, offset] = key[rows]
    value_cache[block, :, offset] = value[rows]


def attention(
    *,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    block_table: Tensor,
    causal: bool,
    **_: object,
) -> None:
    size, starts = key_cache.shape[2], query_start_loc.tolist()
    for i, length in enumerate(seq_lens.tolist()):
        a, b = starts[i], starts[i + 1]
        blocks = block_table[i, : -(-length // size)].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length] for cache in (key_cache, value_cache)
        )
        mask = torch.ones(b - a, length, dtype=torch.bool).tril(length - (b - a)) if causal else None
        output[a:b] = scaled_dot_product_attention(
            query[a:b].transpose(0, 1)[None], keys, values, mask, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)


def gumbel_argmax(logits: Tensor, _seeds: Tensor) -> Tensor:
    return (logits - torch.empty_like(logits).exponential_().log()).argmax(-1)


def expand(out: Tensor, per_request: Tensor, ends: Tensor, replace_from: float, replace_to: float) -> None:
    for i, a, b in spans(ends):
        out[a:b] = replace_to if per_request[i] == replace_from else per_request[i]


def keep_until_refused(row: Tensor, drafts: Tensor, kept: Tensor, fallback: Tensor, bonus: Tensor) -> None:
    for j, ok in enumerate(kept.tolist()):
        row[j] = drafts[j] if ok else fallback[j]
        if not ok:
            return
    row[len(drafts)] = bonus


def verify_greedy(
    out: Tensor, ends: Tensor, drafts: Tensor, target: Tensor, bonus: Tensor, is_greedy: Tensor | None, _max_len: int
) -> None:
    for i, a, b in spans(ends):
        if is_greedy is None or is_greedy[i]:
            kept = drafts[a:b] == target[a:b]
            keep_until_refused(out[i], drafts[a:b], kept, target[a:b], bonus.view(-1)[i])


def verify_sampled(
    out: Tensor,
    ends: Tensor,
    drafts: Tensor,
    _draft_probs: Tensor | None,
    probs: Tensor,
    bonus: Tensor,
    recovered: Tensor,
    uniform: Tensor,
    is_greedy: Tensor,
    *_: object,
) -> None:
    kept = (drafts >= 0) & (probs[torch.arange(len(drafts)), drafts.long()] >= uniform)
    for i, a, b in spans(ends):
        if not is_greedy[i]:
            keep_until_refused(out[i], drafts[a:b], kept[a:b], recovered[a:b], bonus.view(-1)[i])


def recover(
    out: Tensor,
    ends: Tensor,
    drafts: Tensor,
    _draft_probs: Tensor | None,
    probs: Tensor,
    inverse_noise: Tensor,
    *_: object,
) -> None:
    rest = probs.scatter(1, drafts.long().clamp(min=0)[:, None], 0.0)
    for i, a, b in spans(ends):
        out[a:b] = (rest[a:b] * inverse_noise[i]).argmax(-1)


def register() -> None:
    if os.environ.get("VLLM_TARGET_DEVICE") != "cpu":
        return
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers import utils as layer_utils
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
    from vllm.utils import cpu_triton_utils
    from vllm.v1.sample import sampler

    native = torch.ops._C
    native.init_cpu_memory_env = lambda _nodes: None
    native.compute_slot_mapping_kernel_impl = slot_mapping
    native.gelu_new = lambda out, x: out.copy_(gelu(x, approximate="tanh"))
    native.greedy_argmax = lambda logits: logits.argmax(-1)
    native.fused_gumbel_argmax = gumbel_argmax
    native.expand_kernel_impl = expand
    native.rejection_greedy_sample_kernel_impl = verify_greedy
    native.rejection_random_sample_kernel_impl = verify_sampled
    native.sample_recovered_tokens_kernel_impl = recover
    ops.cpu_attn_get_scheduler_metadata = lambda **_: torch.empty(0)
    ops.cpu_attn_reshape_and_cache = write_kv
    ops.cpu_attention_with_kv_cache = attention
    RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
    layer_utils.check_cpu_sgl_kernel = lambda *_: False  # A host with AMX would otherwise ask for a missing kernel.
    # vLLM would compile this at the first request for log-probabilities, which takes 15 s and a C++ compiler.
    sampler.batched_count_greater_than = lambda rows, values: (rows >= values).sum(-1)
    # These kernels take any dtype; the cast would truncate temperatures.
    cpu_triton_utils._ensure_int64 = lambda tensor: tensor
