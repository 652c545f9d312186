"""A ``worker_cls`` that runs Qwen's linear attention in float32, which the CPU's kernel refuses.

Only that kernel is replaced, by its recurrence one token at a time.
"""

from itertools import pairwise

import torch
from torch.nn import functional
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name

from tests.support.shims.parallel import ParallelWorker


def _core(
    mixed_qkv: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    core_attn_out: torch.Tensor,
    layer_name: LayerNameType,
) -> None:
    context = get_forward_context()
    if context.attn_metadata is None:
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    step, states = context.attn_metadata[layer.prefix], vars(layer).setdefault("states", {})
    weights = layer.conv1d.weight[:, 0].T
    decays = torch.exp(-layer.A_log.exp() * functional.softplus(a + layer.dt_bias))
    for number, rows in enumerate(pairwise(step.non_spec_query_start_loc.tolist())):
        slot = int(step.non_spec_state_indices_tensor[number])
        if number >= step.num_decodes and not step.has_initial_state[number]:
            size = (b.shape[1], layer.head_k_dim, layer.head_v_dim)
            states[slot] = torch.zeros_like(weights), torch.zeros(size)
        window, state = states[slot]
        for row in range(*rows):
            window = torch.cat([window[1:], mixed_qkv[row, None]])
            mixed = functional.silu((window * weights).sum(0))
            q, k, v = (one[0, 0] for one in layer.rearrange_mixed_qkv(mixed[None]))
            q, k = (_unit(one).repeat_interleave(len(v) // len(k), 0) for one in (q, k))
            state = state * decays[row, :, None, None]
            change = (v - torch.einsum("hk,hkv->hv", k, state)) * b[row, :, None].sigmoid()
            state = state + k[:, :, None] * change[:, None]
            core_attn_out[row] = torch.einsum("hk,hkv->hv", q, state) / layer.head_k_dim**0.5
        states[slot] = window, state


def _unit(heads):
    return heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + 1e-6)


class Float32Worker(ParallelWorker):
    def load_model(self, *args, **kwargs):
        gdn_attention.cpu_gdn_attention_core = _core
        # With this, vLLM would pack the convolution's weights for its own kernel.
        torch.cpu._is_avx512_bf16_supported = torch.cpu._is_amx_tile_supported = lambda: False
        super().load_model(*args, **kwargs)
