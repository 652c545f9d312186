"""Prompts with images: which rows they fill, and what a model adds for them between layers."""

import base64
import io
import json

import numpy as np
import pytest
import torch
from PIL import Image

import lensvllm
from lensvllm import Ablate, LensError, LensWarning, Patch, Steer, capture, check
from tests.server.fleet import chat
from tests.support.engines import Engine
from tests.support.servers import KEY, Served
from tests.support.treated import vector
from tests.support.truth import TOLERANCE, generate, greedy, reference, relative_error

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
    assert trace.image(0, 1).tobytes() == prompts[0]["multi_modal_data"]["image"][1].tobytes()
    # LLaVA crops the middle two thirds of a wide image.
    columns = {"llava": [1 / 3, 2 / 3], "qwen3_vl": [1 / 6, 1 / 2, 5 / 6]}[engine.model]
    places = trace.select(request=2, modality="image").image_places()
    np.testing.assert_allclose(places.x, columns * 2, atol=0.01)
    np.testing.assert_allclose(places.y, np.repeat([0.25, 0.75], len(columns)), atol=0.01)
    assert (
        trace.label(modality=["two", "none", "one"]).image_places().x.count() == 3 * places.x.size
    )


def large(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (200, 300, 3), np.uint8)
    return Image.fromarray(pixels)


@pytest.mark.engine(LLAVA, QWEN)
def test_replay_and_check_take_images(llm, engine, tmp_path):
    prompts = [prompt(engine, 0, 1), "Only text", prompt(engine, 0)]
    prompts[2]["multi_modal_data"] = {"image": large(0)}
    if engine == QWEN:
        prompts[2]["mm_processor_kwargs"] = {"max_pixels": 6 << 10, "min_pixels": 1 << 10}
    with capture(llm) as trace:
        generate(llm, prompts, 3)
    assert trace.image(2).size == (256, 171)
    large(0).save(tmp_path / "large.png")
    for model in (llm, reference(engine.path)):
        with pytest.raises(LensError, match=r"request 2 is an image of 300 x 200.*None of those"):
            lensvllm.replay(model, trace, images=large(1))
        for some in (trace, trace.select(position=slice(5))):
            again = lensvllm.replay(model, some, images=[large(1), tmp_path / "large.png"])
            values = again.dataset.resid_post.values, some.dataset.resid_post.values
            assert relative_error(*values).max() < TOLERANCE
            assert again.image_places().equals(
                some.image_places().assign_coords(step=again.dataset.step)
            )
            assert again.image(2).tobytes() == trace.image(2).tobytes()
    assert check(llm, prompts, max_tokens=2)


def chat_with(picture):
    file = io.BytesIO()
    picture.save(file, "png")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Who?"}]
    return [{"role": "system", "content": "Be brief"}, {"role": "user", "content": parts}]


def assert_chat(trace, picture):
    assert "".join(trace.select(role="user").dataset.token_text.values) == "<image>" * 4 + "Who?"
    assert "".join(trace.select(role="system").dataset.token_text.values) == "Be brief"
    assert trace.image_places().x.count() == 4
    again = lensvllm.replay(LLAVA.path, trace, images=picture)
    assert relative_error(again.dataset.resid_post, trace.dataset.resid_post).max() < TOLERANCE


@pytest.mark.engine(LLAVA)
def test_a_chat_with_an_image_has_roles(llm):
    # The second time, vLLM has the image in its cache.
    for _ in range(2):
        with capture(llm) as trace:
            llm.chat(chat_with(large(2)), greedy(2), use_tqdm=False)
        assert_chat(trace, large(2))
    assert check(llm, [chat_with(large(3)), "Text"], max_tokens=2)


@pytest.mark.long
@pytest.mark.server(Served("llava"))
def test_a_server_records_images(server):
    for _ in range(2):
        with capture(server.url, api_key=KEY) as trace:
            chat(server.openai(trace.base_url), chat_with(large(2)))
        assert_chat(trace, large(2))


@pytest.mark.engine(LLAVA)
def test_collect_takes_images_and_resumes_by_their_pixels(llm, engine, tmp_path):
    def prompts(seed):
        too_long = prompt(engine, 7)
        too_long["prompt"] += " x" * 600
        pictured = [{"type": "image_pil", "image_pil": large(seed)}]
        return [
            prompt(engine, 0),
            [{"role": "user", "content": pictured}],
            too_long,
            prompt(engine, 7),
        ]

    lensvllm.collect(llm, prompts(1)[:2], tmp_path, progress=False)
    with pytest.raises(LensError, match="Cannot resume: prompt 1"):
        lensvllm.collect(llm, prompts(2), tmp_path, progress=False)
    with pytest.warns(LensWarning, match="Prompt 2 is left out"):
        trace = lensvllm.collect(llm, prompts(1), tmp_path, progress=False)
    assert trace.select(modality="image").requests.rows.tolist() == [4, 4, 4]
    leaving = by_transformers(engine, prompt(engine, 7))[2]
    assert relative_error(trace[2].resid_post.values, leaving).max() < TOLERANCE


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
