"""A store takes more rows only from the same weights, and keeps what its hooks saved."""

import shutil
import warnings
from contextlib import contextmanager

import numpy as np
import pytest
import xarray as xr

from lensvllm import Hook, LensWarning, capture, collect, intervene, open_trace
from lensvllm.errors import UsageError
from tests.support.engines import Engine
from tests.support.fleet import LLAMA
from tests.support.stores import files
from tests.support.truth import assert_matches, generate, greedy

TEXTS = [f"Prompt number {n}" + " and more" * (n % 3) for n in range(6)]
# On a CPU, vLLM's reload_weights spoils an MoE's experts.
DENSE_TP = Engine("gemma2", tp=2)
QUIET = {"layers": 1, "progress": False}


def fine_tuned(path, folder, name):
    """A copy of a checkpoint in which one tensor has moved by a thousandth."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(path, folder)
    tensors = load_file(folder / "model.safetensors")
    tensors[name] = tensors[name] * 1.001
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


@contextmanager
def reloaded(llm, path, original):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": path})
    try:
        yield
    finally:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": original})


def append(llm, store):
    with capture(llm, store, mode="a", **QUIET) as trace:
        outputs = generate(llm, TEXTS[:1], 2)
    return trace, outputs


@pytest.mark.engine(DENSE_TP)
def test_other_weights_are_refused_under_any_name(llm, engine, tmp_path):
    other = fine_tuned(engine.path, tmp_path / "other", "model.layers.0.self_attn.o_proj.weight")
    append(llm, tmp_path / "t")
    before = files(tmp_path / "t")
    with reloaded(llm, other, engine.path):
        with pytest.raises(UsageError, match="Cannot append"):
            append(llm, tmp_path / "t")
        trace, outputs = append(llm, tmp_path / "new")
        assert trace.dataset.attrs["model"] == other
        assert_matches(trace, outputs, other)
    # Training writes each checkpoint over the last one.
    shutil.copy(f"{engine.path}/model.safetensors", other)
    with reloaded(llm, other, engine.path):
        with pytest.raises(UsageError, match="other weights"):
            append(llm, tmp_path / "new")
        append(llm, tmp_path / "newer")
    with pytest.warns(LensWarning, match="different weights"):
        open_trace([tmp_path / "new", tmp_path / "newer"])
    assert files(tmp_path / "t") == before
    assert len(append(llm, tmp_path / "t")[0]) == 2


@pytest.mark.engine(LLAMA)
def test_weights_that_change_inside_a_block_are_warned_of(llm):
    def scale(model, by):
        model.model.norm.weight.data *= by

    try:
        with pytest.warns(LensWarning, match="weights changed"), capture(llm, **QUIET):
            llm.apply_model(lambda model: scale(model, 2))
    finally:
        llm.apply_model(lambda model: scale(model, 0.5))


def saving(scale):
    def keep(rows):
        first = rows.values[:, :4]
        rows.save(norm=rows.values.norm(dim=-1) * scale, sign=first > 0)
        rows.save(wave=first.view(-1, 2, 2) * 1j, big=rows.position + 2**60, none=first[:, :0])

    return Hook(keep, layers=1)


@pytest.mark.engine(LLAMA)
def test_what_hooks_saved_is_in_the_store_through_resuming_joining_and_saving(llm, tmp_path):
    options = {"params": greedy(2), **QUIET}
    collect(llm, TEXTS[:3], tmp_path / "t", interventions=saving(1), **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error", LensWarning)
        resumed = collect(llm, TEXTS, tmp_path / "t", interventions=saving(1), **options)
    with intervene(llm, saving(1)) as block:
        generate(llm, TEXTS, 2)
    copy = resumed.select(request=[1, 4], position=slice(1, None)).save(tmp_path / "copy")
    for trace in (resumed, open_trace(resumed.path), copy, open_trace([copy.path, resumed.path])):
        rows, saved = trace.dataset.resid_post.values, trace.saved
        np.testing.assert_allclose(saved["norm"], np.linalg.norm(rows, axis=-1), rtol=1e-5)
        np.testing.assert_array_equal(saved["sign"], rows[..., :4] > 0)
        np.testing.assert_array_equal(saved["wave"], rows[..., :4].reshape(-1, 1, 2, 2) * 1j)
        np.testing.assert_array_equal(saved["big"][:, 0] - 2**60, trace.dataset.position)
        np.testing.assert_array_equal(saved["norm"].request, trace.dataset.request)
        for name, result in block.saved.items():
            assert (saved[name].dtype, saved[name].shape[1:]) == (result.dtype, result.shape[1:])
    plain = xr.open_zarr(resumed.path, group="saved/0")
    assert plain.attrs["name"] == "norm"
    np.testing.assert_array_equal(plain["values"], resumed.saved["norm"])
    with pytest.warns(LensWarning, match="is not the function of that name"):
        collect(llm, [*TEXTS, "more"], tmp_path / "t", interventions=saving(2), **options)
