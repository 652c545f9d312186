"""What a CUDA graph does to taps, on any device: fixed tensors, padding, and no Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

_READS_ON_THE_HOST = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "lift_fresh")


class Tape(TorchDispatchMode):
    """Records tensor operations. A replay has only those, with every Python number as it was."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert not any(name in str(operation) for name in _READS_ON_THE_HOST), operation
        if "index" in str(operation):
            masks = [t for t in tree_leaves(args[1]) if getattr(t, "dtype", None) is torch.bool]
            assert not masks, f"{operation} with a mask has a shape that depends on values"
        result = operation(*args, **(kwargs or {}))
        self.calls.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        now = {}
        for operation, args, kwargs, then in self.calls:
            args, kwargs = tree_map(lambda one: now.get(id(one), one), (args, kwargs))
            pairs = zip(tree_leaves(then), tree_leaves(operation(*args, **kwargs)), strict=True)
            now.update({id(old): new for old, new in pairs if torch.is_tensor(old)})


def record(work, device):
    """On a GPU this is a real graph."""
    if device.type != "cuda":
        with Tape() as tape:
            work()
        return tape
    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph


class TapGraph:
    """One tap, captured on zeros while no block is open, as vLLM captures it."""

    def __init__(self, buffers, number, like):
        self._inputs = [t.new_zeros(buffers.rows, buffers.taps[number].width) for t in like]
        self._graph = record(lambda: buffers.capture(number, self._inputs), like[0].device)

    def __call__(self, tensors):
        rows = len(tensors[0])
        for fixed, tensor in zip(self._inputs, tensors, strict=True):
            fixed[:rows] = tensor
            fixed[rows:] = torch.nan if fixed.is_floating_point() else 10**6
        self._graph.replay()
        for fixed, tensor in zip(self._inputs, tensors, strict=True):
            tensor.copy_(fixed[:rows])
