"""Holding activation ranges against hooks on the Transformers model."""

import re
from collections import defaultdict
from contextlib import ExitStack

import numpy as np

from lensvllm.plan.tokens import kept_positions
from tests.support.truth import reference, sequences

# From a checkpoint's names to those of the modules that Transformers loads it into.
_LOADED_AS = [
    (r"input_linear", "experts.gate_up_proj"),
    (r"output_linear", "experts.down_proj"),
    (r"router\.layer", "router"),
    (
        r"experts\.(w1|w3|gate_proj|up_proj)$(?<!shared_experts.gate_proj)(?<!shared_experts.up_proj)",
        "experts.gate_up_proj",
    ),
    (r"experts\.w2", "experts.down_proj"),
    (r"^language_model\.model", "model.language_model"),
    (r"^language_model\.lm_head|embed_out", "lm_head"),
    (r"block_sparse_moe", "mlp"),
]


def expert_calls(model, ids):
    """By name: each stack of experts, with the rows and the ids that it was handed."""
    import torch

    calls = {}
    with ExitStack() as hooks, torch.no_grad():
        for name, module in model.named_modules():
            if getattr(getattr(module, "down_proj", None), "ndim", 0) == 3:

                def see(module, args, kwargs, name=name):
                    calls[name] = module, *(*args, *kwargs.values())[:2]

                hooks.enter_context(module.register_forward_pre_hook(see, with_kwargs=True))
        model(input_ids=torch.tensor([ids]), use_cache=False)
    return calls


def expert_inputs(experts, rows, ids):
    """What Transformers multiplies by each expert's matrices, by (matrix, expert)."""
    import torch

    owners = {
        matrix.data_ptr(): (name, expert)
        for name in ("gate_up_proj", "down_proj")
        for expert, matrix in enumerate(getattr(experts, name))
    }
    seen = {}

    class Products(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("linear", "matmul", "__matmul__"):
                seen[owners[args[1].data_ptr()]] = args[0].numpy().copy()
            return function(*args, **(kwargs or {}))

    with torch.no_grad(), Products():
        experts(rows, ids, torch.ones(ids.shape))
    return seen


def hooked_rows(path, requests, tokens="prompt", model=None):
    """Every linear layer's input rows, by its name in Transformers and then by expert or None."""
    import torch

    model, seen = model or reference(path), defaultdict(lambda: defaultdict(list))
    for prompt, output in requests:
        kept = kept_positions(tokens, len(prompt), len(output))
        kept, ids = slice(kept.start, kept.stop), (prompt + output)[: kept.stop]
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                is_matrix = getattr(module._parameters.get("weight"), "ndim", 0) == 2
                if is_matrix and not isinstance(module, torch.nn.Embedding):

                    def see(_, args, name=name, kept=kept):
                        seen[name][None].append(args[0].flatten(0, -2)[kept].numpy().copy())

                    hooks.enter_context(module.register_forward_pre_hook(see))
            calls = expert_calls(model, ids)
        for name, (experts, rows, chosen) in calls.items():
            found = expert_inputs(experts, rows.flatten(0, -2)[kept], chosen[kept])
            for (matrix, expert), values in found.items():
                seen[f"{name}.{matrix}"][expert].append(values)
    return {n: {e: np.concatenate(rows) for e, rows in by.items()} for n, by in seen.items()}


def loaded_as(name, known):
    for pattern, replacement in _LOADED_AS:
        name = name if name in known else re.sub(pattern, replacement, name)
    return name


def assert_equal_rows(ranges, truth, tolerance=1e-4, whole=True):
    if whole:
        assert {loaded_as(name, truth) for name in ranges.names} == set(truth)
    for name in ranges.names:
        found, expected = ranges[name], truth[loaded_as(name, truth)]
        experts = found.expert.values.tolist() if "expert" in found.dims else [None]
        assert set(expected) <= set(experts), name
        arrays = {key: found[key].values for key in (*found.data_vars, "observed")}
        for expert in experts:
            ours = {
                key: array[expert if expert is not None else ()] for key, array in arrays.items()
            }
            rows = expected.get(expert, np.empty((0, 0))).astype(np.float64)
            assert (ours.pop("count"), ours.pop("observed")) == (len(rows), len(rows) > 0), name
            if not len(rows):
                assert np.isnan(list(ours.values())).all()
                continue
            theirs = {"min": rows.min(0), "max": rows.max(0), "absmax": abs(rows).max(0)}
            for key, values in (theirs | {"mean": rows.mean(0), "variance": rows.var(0)}).items():
                scale = abs(rows).max() ** (2 if key == "variance" else 1)
                assert ours[key].shape == values.shape, (name, expert, key)
                assert abs(ours[key] - values).max() <= tolerance * scale, (name, expert, key)


def assert_ranges(ranges, outputs, path, tokens="prompt", **options):
    assert_equal_rows(ranges, hooked_rows(path, sequences(outputs), tokens), **options)
