"""Make expert, pipeline and MoE data parallelism run on vLLM's CPU build.

It is a ``worker_cls``, which leaves ``worker_extension_cls`` free for the test.
"""

from vllm.v1.worker.cpu_worker import CPUWorker


def _honour_expert_map():
    """The CPU kernel ignores the expert map, so give other ranks' experts no weight."""
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

    apply = CPUUnquantizedExperts.apply

    def apply_local_experts(self, **kwargs):
        if (expert_map := kwargs.get("expert_map")) is not None:
            local = expert_map[kwargs["topk_ids"].long()]
            kwargs["topk_weights"] = kwargs["topk_weights"] * (local >= 0)
            kwargs["topk_ids"] = local.clamp(min=0).to(kwargs["topk_ids"].dtype)
        return apply(self, **kwargs)

    CPUUnquantizedExperts.apply = apply_local_experts


def _add_uneven_collectives():
    """Data-parallel MoE layers exchange different numbers of rows, which the CPU's class cannot."""
    import torch
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    def all_gatherv(self, input_, dim=0, sizes=None):
        if not isinstance(input_, torch.Tensor):
            return [all_gatherv(self, one, dim, sizes) for one in input_]
        parts = [None] * self.world_size
        torch.distributed.all_gather_object(parts, input_, group=self.cpu_group)
        return torch.cat(parts, dim)

    def reduce_scatterv(self, input_, dim=-1, sizes=None):
        torch.distributed.all_reduce(total := input_.clone(), group=self.cpu_group)
        parts = total.split(sizes or total.shape[dim] // self.world_size, dim)
        return parts[self.rank_in_group].contiguous()

    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv


class ParallelWorker(CPUWorker):
    def load_model(self, *args, **kwargs):
        from vllm.distributed import get_pp_group

        if self.parallel_config.enable_expert_parallel:
            _honour_expert_map()
        if self.parallel_config.data_parallel_size > 1:
            _add_uneven_collectives()
        super().load_model(*args, **kwargs)
        runner = self.model_runner
        # A GPU allocates this in its warm-up run, which the CPU skips.
        if not get_pp_group().is_first_rank and runner.intermediate_tensors is None:
            runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
                batch_size=runner.max_num_tokens,
                dtype=runner.model_config.dtype,
                device=runner.device,
            )
