"""Prompts with images: which rows they fill, and what a model adds for them between layers."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import lensvllm
from lensvllm import Ablate, LensError, LensWarning, Patch, Steer, capture, check
from tests.support.engines import Engine
from tests.support.treated import vector
from tests.support.truth import TOLERANCE, generate, reference, relative_error

LLAVA = Engine("llava")
QWEN = Engine("qwen3_vl", options={"limit_mm_per_prompt": {"image": 2, "video": 0}})
TAGS = {"llava": "<image>", "qwen3_vl": "<|vision_start|><|image_pad|><|vision_end|>"}


def prompt(engine, *seeds):
    pixels = (np.random.default_rng(seed).integers(0, 256, (64, 96, 3), np.uint8) for seed in seeds)
    text = "".join(f"See {TAGS[engine.model]}" for _ in seeds) + " What is it?"
    return {"prompt": text, "multi_modal_data": {"image": list(map(Image.fromarray, pixels))}}


def by_transformers(engine, given):
    """Which tokens are an image's, and what enters and leaves each layer."""
    from transformers import AutoProcessor

    model, entering, leaving = reference(engine.path), [], []
    inputs = AutoProcessor.from_pretrained(engine.path)(
        text=given["prompt"], images=given["multi_modal_data"]["image"], return_tensors="pt"
    )

    def note(_, args, output):
        entering.append(args[0][0].clone())
        leaving.append(output[0].clone())

    hooks = [layer.register_forward_hook(note) for layer in model.model.language_model.layers]
    with torch.no_grad():
        model(**inputs, use_cache=False)
    for hook in hooks:
        hook.remove()
    is_image = (inputs["input_ids"][0] == model.config.image_token_id).numpy()
    return is_image, torch.stack(entering, 1).numpy(), torch.stack(leaving, 1).numpy()


@pytest.mark.engine(LLAVA, QWEN)
def test_image_rows_are_marked_and_match_transformers(llm, engine):
    prompts = [prompt(engine, 0, 1), "Only text", prompt(engine, 1)]
    with capture(llm, tokens="prompt") as trace:
        generate(llm, prompts, 2)
    is_image, _, leaving = by_transformers(engine, prompts[0])
    assert trace[0].modality.values.tolist() == np.where(is_image, "image", "text").tolist()
    assert relative_error(trace[0].resid_post.values, leaving).max() < TOLERANCE
    (first, second), none, (again,) = map(json.loads, trace.requests.media)
    assert (none, again["hash"] == second["hash"] != first["hash"]) == ([], True)
    assert trace.select(modality="image").requests.rows.tolist() == [
        is_image.sum(),
        is_image.sum() / 2,
    ]
    assert trace.activations.norms(by="modality").modality.values.tolist() == ["image", "text"]
    trace.label(modality=["two", "none", "one"])
    with pytest.raises(LensError, match="Request 0 has an image"):
        lensvllm.replay(engine.path, trace)


@pytest.mark.engine(LLAVA)
def test_an_intervention_is_aimed_at_an_image_or_at_the_text(llm, engine):
    def embed(*changes, given=(prompt(engine, 0),)):  # noqa: B008
        with capture(llm, sites="embed", interventions=changes) as trace:
            generate(llm, list(given), 2)
        return trace

    plain, added = embed(), vector(128)
    is_image = plain.dataset.modality.values == "image"
    for word, rows in (("image", is_image), ("text", ~is_image)):
        moved = embed(Steer(None, added, site="embed", positions=word)).dataset.embed[:-1]
        expected = plain.dataset.embed[:-1] + rows[:-1, None] * added.numpy()
        np.testing.assert_allclose(moved, expected, atol=1e-5)
    # The other image lies elsewhere in its prompt.
    other = prompt(engine, 1)
    other["prompt"] = f"Look. {other['prompt']}"
    patched = embed(Patch(plain, None, "embed", positions="image"), given=[other])
    found, source = (one.select(modality="image").dataset.embed for one in (patched, plain))
    np.testing.assert_array_equal(found, source)
    with pytest.warns(LensWarning, match="left 1 of its requests as they were"):
        embed(Steer(None, added, site="embed", positions="image"), given=["Only text"])


@pytest.mark.engine(QWEN)
def test_features_added_between_layers_are_a_part_of_their_own(llm, engine):
    with capture(llm, sites=["embed", "attn_out", "mlp_out", "resid_post"]) as trace:
        generate(llm, prompt(engine, 0), 1)
    rows, (is_image, entering, leaving) = (
        trace[0].compute(),
        by_transformers(engine, prompt(engine, 0)),
    )
    assert rows.deepstack_layer.values.tolist() == [1, 2]
    truth = (entering[:, 1:3] - leaving[:, :2])[is_image]
    assert relative_error(rows.deepstack.values[is_image], truth).max() < TOLERANCE
    assert not rows.deepstack[~is_image].any()
    total = (
        rows.embed
        + (rows.attn_out + rows.mlp_out).sum("layer")
        + rows.deepstack.sum("deepstack_layer")
    )
    assert relative_error(total.values, rows.resid_post.values[:, -1]).max() < TOLERANCE
    assert check(llm, sites=["attn_out", "mlp_out"]).summary.endswith("attn_out, mlp_out.")


@pytest.mark.engine(QWEN)
def test_a_patch_of_the_stream_says_that_later_additions_remain(llm, engine):
    def last_layer(seed, *changes):
        with capture(llm, sites=["resid_post", "deepstack"], interventions=changes) as trace:
            generate(llm, prompt(engine, seed), 1)
        return trace, trace.dataset.resid_post.values[:, -1]

    source, truth = last_layer(0)
    with pytest.warns(LensWarning, match="before layers 1, 2.*'deepstack'"):
        assert relative_error(last_layer(1, Patch(source, 0))[1], truth).max() > 0.1
    both = Patch(source, 0), Patch(source, None, "deepstack")
    assert relative_error(last_layer(1, *both)[1], truth).max() < TOLERANCE
    assert relative_error(last_layer(1, Patch(source, 2))[1], truth).max() < TOLERANCE
    assert abs(last_layer(1, Ablate(None, "deepstack"))[0].dataset.deepstack).max() == 0
