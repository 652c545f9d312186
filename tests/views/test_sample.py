"""notebooks/data/sample.zarr is a store of format 1 that every release must open.

If this fails, mend the reader. Recording the sample again would hide the break from users' stores.
"""

import hashlib

import numpy as np
import pytest
import xarray as xr

from lensvllm import open_trace
from tests.support.notebooks import NOTEBOOKS

SAMPLE = NOTEBOOKS / "data" / "sample.zarr"
DIGESTS = {
    "expert_ids": "4414999b7a711b7b",
    "expert_weights": "a176db0aa9e39c75",
    "resid_post": "791f9a5acbf3e228",
    "router_logits": "bce444ffde9e68bb",
    "request": "4dd5a0642486642c",
    "position": "c26c378d54c777e6",
    "token_id": "5e1e016a825ecc81",
    "next_token_id": "cb22cc7ffb4fbaf6",
    "generated": "cf442d6a4a5ef8b7",
    "special": "b79676a0f7410e27",
    "turn": "f1e6ee2cf064d334",
}


def test_the_sample_is_whole_and_under_three_megabytes():
    trace = open_trace(SAMPLE)
    trace.verify()
    assert trace.complete
    assert trace.dataset.attrs["lensvllm_format"] == 1
    assert sum(path.stat().st_size for path in SAMPLE.rglob("*") if path.is_file()) < 3e6


@pytest.mark.parametrize(
    "read", [lambda path: open_trace(path).dataset, xr.open_zarr], ids=["lensvllm", "xarray"]
)
def test_every_array_still_has_its_recorded_bytes(read):
    dataset = read(SAMPLE)
    found = {name: np.ascontiguousarray(dataset[name]).tobytes() for name in DIGESTS}
    assert {name: hashlib.sha256(data).hexdigest()[:16] for name, data in found.items()} == DIGESTS


def test_its_requests_labels_roles_and_rules_still_mean_the_same():
    trace = open_trace(SAMPLE)
    assert trace.requests.domain.value_counts().to_dict() == {"code": 5, "math": 5, "prose": 5}
    answer = trace.select(request=13, generated=True).dataset.token_id.values
    assert trace.requests.output[13] == trace.vocabulary.decode(answer) != ""
    asked = trace.select(request=14, role="user").dataset.token_id.values
    assert trace.vocabulary.decode(asked) == "Say 你好 and describe the sea 🌊"
    last = trace[13].sel(position=37)
    assert (last.token_text.item(), last.role.item()) == (".", "assistant")
    assert last.expert_ids.sel(moe_layer=22).values.tolist() == [13, 3, 21, 19, 12, 15, 27, 4]
    assert last.resid_post.sel(layer=12).values[0] == 0.00341796875
    assert len(trace.steps) == 21
    assert (trace.experts.agreement() == 1).all()
