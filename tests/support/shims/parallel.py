"""Make expert and pipeline parallelism run on vLLM's CPU build.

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


class ParallelWorker(CPUWorker):
    def load_model(self, *args, **kwargs):
        from vllm.distributed import get_pp_group

        if self.parallel_config.enable_expert_parallel:
            _honour_expert_map()
        super().load_model(*args, **kwargs)
        runner = self.model_runner
        # A GPU allocates this in its warm-up run, which the CPU skips.
        if not get_pp_group().is_first_rank and runner.intermediate_tensors is None:
            runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
                batch_size=runner.max_num_tokens,
                dtype=runner.model_config.dtype,
                device=runner.device,
            )
