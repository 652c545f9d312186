"""Each row's place in its image, against the rows that change when a spot is painted there."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from lensvllm.analysis.rows.images import cell_centres
from lensvllm.engine.client.image_tiles import TILED, WHOLE, image_tiles

WIDTH, HEIGHT = 200, 120
SQUARE = {"size": {"height": 32, "width": 32}}
SPLIT = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
SCAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 32}
SCAN |= {"pan_and_scan_max_num_crops": 2, "pan_and_scan_min_ratio_to_activate": 1.2}
PROCESSORS = {
    "llava": ("CLIP", {"size": {"shortest_edge": 32}, "crop_size": 32}, {}),
    "paligemma": ("Siglip", SQUARE, {}),
    "gemma3": ("Gemma3", SQUARE, SCAN),
    "idefics3": ("Idefics3", SPLIT, {}),
    "smolvlm": ("SmolVLM", SPLIT, {}),
    **{
        name: ("Qwen2VL", {"patch_size": 8}, {"max_pixels": 6000, "min_pixels": 256})
        for name in WHOLE
    },
}
_TEXT = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8}
_TEXT |= {"num_attention_heads": 1, "num_key_value_heads": 1, "pad_token_id": 0, "num_experts": 2}
_VISION = {"hidden_size": 32, "embed_dim": 32, "out_hidden_size": 32, "intermediate_size": 32}
_VISION |= {"num_hidden_layers": 2, "depth": 2, "num_attention_heads": 2, "num_heads": 2}
_VISION |= {"image_size": 32, "patch_size": 8, "window_size": 32, "deepstack_visual_indexes": [0]}
_MORE = {"gemma3": {"mm_tokens_per_image": 4}, "paligemma": {"projection_dim": 32}}


def local_model(model_type):
    """Its attention adds nothing, so a row depends on its own pixels alone."""
    vision = _VISION | ({"model_type": "clip_vision_model"} if model_type == "llava" else {})
    config = transformers.AutoConfig.for_model(
        model_type, text_config=dict(_TEXT), vision_config=vision, **_MORE.get(model_type, {})
    )
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config).eval()
    for name, weight in model.named_parameters():
        is_attention = "out_proj" in name or "attn.proj" in name
        weight.data = torch.randn_like(weight) * 0.1 * (not is_attention)
    return model


@pytest.mark.parametrize("model_type", [*WHOLE, *TILED])
def test_a_spot_changes_the_rows_that_are_said_to_hold_it(model_type):
    name, settings, options = PROCESSORS[model_type]
    processor, model = (
        getattr(transformers, f"{name}ImageProcessor")(**settings),
        local_model(model_type),
    )

    def rows_of(pixels):
        made = processor(images=[Image.fromarray(pixels)], return_tensors="pt", **options)
        given = {key: made[key] for key in ("pixel_values", "image_grid_thw") if key in made}
        with torch.no_grad():
            found = model.get_image_features(**given).pooler_output
        return torch.cat([one.flatten(0, -2) for one in found])

    blank = np.full((HEIGHT, WIDTH, 3), 100, np.uint8)
    plain = rows_of(blank)
    tiles = image_tiles(model_type, processor, options, (WIDTH, HEIGHT), len(plain))
    assert len(tiles) == {"gemma3": 3, "idefics3": 7, "smolvlm": 7}.get(model_type, 1)
    first = 0
    for tile in tiles:
        (xs, ys), count = cell_centres(tile), tile["lines"] * tile["columns"]
        for line, column in ((0, -1), (-1, 0), (1, 1)):
            spotted, (x, y) = blank.copy(), (round(xs[column] * WIDTH), round(ys[line] * HEIGHT))
            spotted[y - 3 : y + 3, x - 3 : x + 3] = 255
            change = (rows_of(spotted) - plain)[first : first + count].norm(dim=1)
            assert change.argmax() == np.arange(count).reshape(len(ys), -1)[line, column]
        first += count
    assert image_tiles(model_type, processor, options, (WIDTH, HEIGHT), len(plain) + 1) is None


def test_a_crop_is_read_off_and_another_model_is_not_guessed():
    processor = transformers.CLIPImageProcessor(**PROCESSORS["llava"][1])
    (tile,) = image_tiles("llava", processor, {}, (WIDTH, HEIGHT), 16)
    np.testing.assert_allclose(tile["box"], [0.2, 0, 0.8, 1], atol=0.015)
    assert image_tiles("llava_next", processor, {}, (WIDTH, HEIGHT), 16) is None
