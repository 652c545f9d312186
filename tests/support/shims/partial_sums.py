"""A ``worker_cls`` that makes Llama run as the CUDA classes of Qwen3.5 and DeepSeek V3.2 do.

A layer returns its rank's partial sum and the whole residual, and the next norm reduces. Norms and
attention are called by methods of their own. Large steps divide their rows between the ranks.
"""

from functools import partial

import torch
from vllm.distributed import get_tp_group

from tests.support.shims.parallel import ParallelWorker

LARGE_STEP = 32


def _forward_fused(norm, hidden, residual):
    if residual is None:
        return None, norm.forward_native(hidden), hidden
    return None, *norm.forward_native(get_tp_group().all_reduce(hidden.clone()), residual)


def _forward_cuda(attention, positions, hidden):
    return type(attention).forward(attention, positions, hidden)


def _layer(layer, positions, hidden, residual):
    group = get_tp_group()
    if is_divided := len(hidden) < len(positions):
        hidden = group.all_gather(hidden, 0)
        if residual is not None:
            hidden, residual = hidden / group.world_size, group.all_gather(residual, 0)
    _, hidden, residual = layer.input_layernorm.forward_fused(hidden, residual)
    hidden = layer.self_attn.forward_cuda(positions, hidden)
    _, hidden, residual = layer.post_attention_layernorm.forward_fused(hidden, residual)
    hidden = layer.mlp(hidden)
    return (_own(group.all_reduce(hidden)), _own(residual)) if is_divided else (hidden, residual)


def _own(rows):
    return rows.chunk(get_tp_group().world_size)[get_tp_group().rank_in_group]


def _model(model, input_ids, positions, *_, **__):
    hidden, residual, rows = model.embed_input_ids(input_ids), None, len(positions)
    is_divided = model.use_residual_sequence_parallel and rows >= LARGE_STEP and rows % 2 == 0
    hidden = _own(hidden) if is_divided else hidden
    for layer in model.layers:
        hidden, residual = layer(positions, hidden, residual)
    if is_divided:
        return get_tp_group().all_gather(model.norm(hidden, residual)[0], 0)
    return _forward_fused(model.norm, hidden, residual)[1]


class PartialSumWorker(ParallelWorker):
    @torch.no_grad()
    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        model = self.get_model().model
        type(model.norm).forward_fused = _forward_fused
        type(model.layers[0].self_attn).forward_cuda = _forward_cuda
        type(model.layers[0]).forward = _layer
        model.forward, model.use_residual_sequence_parallel = partial(_model, model), True
        for layer in model.layers:
            layer.self_attn.o_proj.reduce_results = layer.mlp.down_proj.reduce_results = False
