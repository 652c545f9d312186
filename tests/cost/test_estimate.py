"""Estimates match published sizes and counts worked by hand; the rest is refused."""

import json
import subprocess
import sys

import numpy as np
import pytest

from lensvllm import LensError, estimate_cost
from lensvllm.cli import main
from tests.cost import published
from tests.cost.published import CHATGLM3, DEEPSEEK_V2, LLAMA_3_8B, MIXTRAL

SMALL = {"model_type": "llama", "num_hidden_layers": 4, "hidden_size": 8, "vocab_size": 11}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 10}
SMALL |= {"dtype": "float16"}
# Each layer: q and o 8x8, k and v 8x4, three of 8x10 in the MLP, and two norms.
PROJECTIONS, MLP, NORMS, HEAD = 4 * 192, 4 * 240, 9 * 8, 88


def estimate(config, input_len=5, output_len=3, **options):
    return estimate_cost(config, input_len=input_len, output_len=output_len, **options)


@pytest.mark.parametrize(
    ("name", "billions", "active"),
    [
        ("MIXTRAL", "46.7", "12.9"),
        ("DEEPSEEK_V2", "236", "21"),
        ("DEEPSEEK_MOE", "16.4", "2.8"),
        ("DEEPSEEK_V3", "671", None),
        ("QWEN_MOE", "14.3", "2.7"),
        ("QWEN_7B", "7.72", "7.72"),
        ("HUNYUAN_LARGE", "389", None),
        ("LLAMA_3_8B", "8.03", "8.03"),
        ("BLOOM", "176", "176"),
    ],
)
def test_published_sizes_come_out(name, billions, active):
    cost = estimate(getattr(published, name))
    for count, text in ((cost.parameters, billions), (cost.active_parameters, active)):
        assert text is None or f"{count / 1e9:.{len(text.partition('.')[2])}f}" == text


def test_falcons_first_spelling_is_the_same_model():
    new = {"model_type": "falcon", "hidden_size": 8192, "num_hidden_layers": 60, "num_kv_heads": 8}
    new |= {"num_attention_heads": 128, "vocab_size": 65024, "new_decoder_architecture": True}
    assert estimate(published.FALCON_40B).components.equals(estimate(new).components)


def test_chatglm_by_hand():
    qkv, out, mlp = 4096 * (4096 + 2 * 2 * 128), 4096 * 4096, 4096 * 2 * 13696 + 13696 * 4096
    table = 65024 * 4096
    cost = estimate(CHATGLM3, 100, 2)
    assert cost.parameters == 28 * (qkv + 4608 + out + mlp + 2 * 4096) + 4096 + 2 * table
    assert cost.parameters == 6_243_584_000
    assert cost.prefill_flops == 28 * (200 * (qkv + out + mlp) + 4 * 4096 * 5050) + 2 * table
    assert cost.decode_flops == 28 * (2 * (qkv + out + mlp) + 4 * 4096 * 101) + 2 * table
    assert cost.kv_cache_bytes == 28 * 101 * 2 * 2 * 128 * 2
    every_head = estimate(CHATGLM3 | {"multi_query_attention": False}, 100, 2)
    assert every_head.kv_cache_bytes == 16 * cost.kv_cache_bytes


def test_kv_shared_across_layers_by_hand():
    config = SMALL | {"model_type": "hunyuan", "cla_share_factor": 2}
    own, shared = estimate(config), estimate(config | {"use_cla": True})
    assert own.components.equals(estimate(SMALL).components)
    # Layers 1 and 3 have no k and v, and write nothing, but read as much as the others.
    assert shared.parameters == 2 * 192 + 2 * 128 + MLP + NORMS + 2 * HEAD
    assert shared.prefill_flops == 2 * (5 * (2 * 192 + 2 * 128 + MLP) + 4 * 16 * 15 + HEAD)
    assert (own.kv_cache_bytes, shared.kv_cache_bytes) == (4 * 7 * 16, 2 * 7 * 16)
    assert shared.components.decode_bytes["attention"] == 16 * (4 * (6 + 7) + 2 * 2)


def test_hunyuans_sizes_may_differ_by_layer():
    config = SMALL | {"model_type": "hunyuan", "num_experts": 4, "use_mixed_mlp_moe": True}
    config |= {"moe_topk": [1, 2, 1, 2], "moe_intermediate_size": [3, 3, 5, 5]}
    parts = estimate(config | {"num_shared_expert": [1, 1, 2, 0]}).components
    assert parts.parameters["experts"] == 4 * 24 * (3 + 3 + 5 + 5)
    assert parts.active_parameters["experts"] == 24 * (3 + 6 + 5 + 10)
    assert parts.parameters["shared_experts"] == 4 * 240


def test_bytes_by_hand():
    cost = estimate(SMALL, batch=3)
    weights = 2 * (PROJECTIONS + MLP + NORMS + HEAD)
    # A position is 16 bytes in each of 4 layers, and so is a row of the embedding.
    assert cost.prefill_bytes == weights + 3 * (5 * 16 + 64 * (5 + 5))
    assert cost.decode_bytes == 2 * weights + 3 * (2 * 16 + 64 * (6 + 7 + 2))
    assert cost.weight_bytes == 2 * cost.parameters
    tied = estimate(SMALL | {"tie_word_embeddings": True}, batch=3)
    assert (tied.parameters, tied.decode_bytes) == (cost.parameters - HEAD, cost.decode_bytes)
    assert estimate(SMALL, batch=3, dtype="float32").decode_bytes == 2 * cost.decode_bytes
    assert estimate(SMALL, batch=3, kv_cache_dtype="fp8").kv_cache_bytes == 3 * 7 * 32


def test_the_head_runs_only_for_sampled_rows():
    for output_len, head in ((0, [0, 0]), (1, [2 * HEAD, 0]), (4, [2 * HEAD, 6 * HEAD])):
        parts = estimate(SMALL, 50, output_len).components
        assert list(parts.loc["head", ["prefill_flops", "decode_flops"]]) == head
        assert list(parts.loc["head", ["prefill_bytes", "decode_bytes"]]) == head
    assert estimate(SMALL, 50, 1).decode_bytes == 0


def test_a_window_by_hand():
    kinds = ["sliding_attention"] * 3 + ["full_attention"]
    cost = estimate(SMALL | {"sliding_window": 3, "layer_types": kinds})
    attention = cost.components.loc["attention"]
    assert attention.prefill_flops == 32 * (3 * (1 + 2 + 3 + 3 + 3) + 15)
    assert attention.decode_flops == 32 * (3 * (3 + 3) + 6 + 7)
    assert attention.decode_bytes == 16 * (3 * (3 + 3) + 6 + 7 + 4 * 2)
    assert cost.kv_cache_bytes == 16 * (3 * 3 + 7)


def test_latent_attention_caches_one_small_vector_that_every_device_copies():
    cost = estimate(DEEPSEEK_V2, 1000, 1, tensor_parallel=8)
    assert cost.kv_cache_bytes == cost.per_device.kv_cache_bytes.sum() == 60 * 1000 * 576 * 2


def test_a_batch_reads_as_many_experts_as_random_choices_reach():
    one_expert = 32 * 3 * 4096 * 14336 * 2
    chosen = np.random.default_rng(0).random((4000, 4, 8)).argsort(-1)[..., :2]
    reached = np.mean([len(np.unique(step)) for step in chosen])
    for batch, experts in ((1, 2), (4, reached), (500, 8)):
        moved = estimate(MIXTRAL, 5, 2, batch=batch).components.decode_bytes["experts"]
        assert moved / one_expert == pytest.approx(experts, rel=0.01)


def test_tensor_parallelism_splits_all_but_norms_and_too_few_kv_heads():
    whole, two, four = (estimate(SMALL, tensor_parallel=n) for n in (1, 2, 4))
    assert whole.per_device.eq(whole.components).all(axis=None)
    assert four.components.equals(whole.components)
    assert two.per_device.parameters.sum() == (whole.parameters - NORMS) / 2 + NORMS
    assert two.per_device.decode_flops.sum() == whole.decode_flops / 2
    assert four.per_device.kv_cache_bytes.sum() == whole.kv_cache_bytes / 2
    assert four.per_device.parameters["attention_projections"] == 4 * (128 / 4 + 64 / 2)


@pytest.mark.parametrize("name", ["llama_gptq", "llama_w8a8"])
def test_quantized_weights_take_what_their_file_does(name):
    from tests.support.checkpoints import checkpoint

    folder = checkpoint(name)
    stored, cost = (folder / "model.safetensors").stat().st_size, estimate(folder)
    # The file also has a header, and indexes or scales for each channel.
    assert 0.96 * stored < cost.weight_bytes < stored
    plain = estimate(folder, quantization="none")
    assert (plain.weight_bytes, plain.decode_flops) == (4 * cost.parameters, cost.decode_flops)


def test_quantization_spares_what_the_config_excepts_or_says_that_it_did_not():
    def quantized(*names):
        settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head", *names]}
        return estimate(SMALL | {"quantization_config": settings})

    rest = 2 * (NORMS + 2 * HEAD)
    assert estimate(SMALL, quantization="fp8").weight_bytes == PROJECTIONS + MLP + rest
    spared = quantized("model.layers.*.self_attn")
    assert (spared.weight_bytes, spared.notes) == (2 * PROJECTIONS + MLP * 4.25 / 8 + rest, [])
    assert "'model.layers.0.mlp' unquantized" in quantized("model.layers.0.mlp").notes[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba"}, "model_type 'mamba' is not known"),
        ({"model_type": "lama"}, "Did you mean 'llama'"),
        ({"model_type": None}, "has no model_type"),
        ({"intermediate_size": None}, "has no intermediate_size"),
        ({"hidden_size": "8"}, "hidden_size is '8'"),
        ({"num_hidden_layers": 10**9}, "the limit is 4,096"),
        ({"num_key_value_heads": 3}, "cannot share 3 KV heads"),
        ({"hidden_size": 9}, "do not divide"),
        ({"attention_bias": "no"}, "true or false"),
        ({"num_local_experts": 8}, "it has experts"),
        ({"kv_lora_rank": 4}, "it has latent attention"),
        ({"use_cla": True, "cla_share_factor": 2}, "shared across layers"),
        ({"is_encoder_decoder": True}, "an encoder"),
        ({"layer_types": ["linear_attention"] * 4}, "has 'linear_attention'"),
        ({"layer_types": ["full_attention"]}, "not a list of 4"),
        ({"intermediate_size": [10, 10]}, "2 values for 4 layers"),
        ({"model_type": "qwen3"}, "has no head_dim"),
        ({"model_type": "mixtral", "num_experts": 2, "num_experts_per_tok": 3}, "3 of 2 experts"),
        ({"quantization_config": {"quant_method": "aqlm"}}, r"\(aqlm\) does not give"),
    ],
)
def test_a_config_that_is_not_understood_is_an_error(change, message):
    with pytest.raises(LensError, match=message):
        estimate(SMALL | change)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": 0}, "batch=0 must be an integer from 1"),
        ({"input_len": 2.5}, "input_len=2.5"),
        ({"output_len": True}, "output_len=True"),
        ({"tensor_parallel": 3}, "Give one of 1, 2, 4"),
        ({"dtype": "bf16"}, "Did you mean 'bfloat16'"),
        ({"kv_cache_dtype": "fp3"}, "kv_cache_dtype='fp3'"),
        ({"quantization": "gguf"}, "quantization='gguf'"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(LensError, match=message):
        estimate(SMALL, **options)


def test_a_config_that_cannot_be_found_or_read_is_named(tmp_path, monkeypatch):
    (tmp_path / "broken.json").write_text("{")
    (tmp_path / "list.json").write_text("[]")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    for model, message in (
        (tmp_path, "config.json cannot be read"),
        (tmp_path / "broken.json", "is not JSON"),
        (tmp_path / "list.json", "is not a model's config"),
        (str(tmp_path / "absent"), "no folder or file"),
        ("openai-community/gpt2", "pip install huggingface_hub"),
        (3, "must be a folder"),
    ):
        with pytest.raises(LensError, match=message):
            estimate(model)


@pytest.mark.hub
def test_a_name_on_the_hub_fetches_only_the_config(monkeypatch):
    import huggingface_hub

    fetched, download = [], huggingface_hub.hf_hub_download

    def noting(*arguments):
        fetched.append(arguments[1])
        return download(*arguments)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", noting)
    cost = estimate("openai-community/gpt2", 1000, 30)
    assert (cost.parameters, fetched) == (124_439_808, ["config.json"])
    assert "it has 1,024 positions" in cost.notes[-1]

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_: open("/"))  # noqa: SIM115
    with pytest.raises(LensError, match=r"could not be fetched .*IsADirectoryError"):
        estimate("openai-community/gpt2")


def test_a_models_name_stays_text():
    page = estimate(SMALL | {"_name_or_path": "<script>x"})._repr_html_()
    assert "&lt;script&gt;x" in page
    assert "<script" not in page


def test_the_command_prints_the_estimate_without_torch(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_8B))
    options = ["--batch=4", "--input-len=9", "--output-len=7", "--tensor-parallel=2"]
    options += ["--dtype=float32", "--kv-cache-dtype=fp8", "--quantization=awq"]
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'vllm', 'transformers']))\n"
        "from lensvllm.cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", code, "cost", tmp_path, *options, "--json"]
    printed = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    precision = {"dtype": "float32", "kv_cache_dtype": "fp8", "quantization": "awq"}
    cost = estimate(tmp_path, 9, 7, batch=4, tensor_parallel=2, **precision)
    assert printed["decode_bytes"] == cost.decode_bytes
    assert printed["per_device"] == cost.per_device.to_dict("index")

    assert main(["cost", str(tmp_path)]) == 0
    assert "parameters  8.03B" in capsys.readouterr().out
    assert main(["cost", str(tmp_path), "--batch=0"]) == 1
    assert "batch=0 must be" in capsys.readouterr().err
