"""The user's own function: what it gets and may do, who accepts it, and how it fails."""

import sys
import threading
import types

import numpy as np
import pytest
import torch

from lensvllm import Hook, LensError, Steer, capture, describe, intervene
from lensvllm.errors import HookError
from tests.engine.discovery.test_families import LLAMA
from tests.interventions.test_targets import assert_saved_once, note_norms
from tests.recording.test_parallel import PP, TP
from tests.support.by_hand import Change
from tests.support.engines import Engine
from tests.support.fleet import LLAMAS, MIXTRAL, MIXTRAL_HERE
from tests.support.notebooks import printed, run_notebook
from tests.support.treated import (
    DONOR,
    PROMPT,
    REPORTED,
    adding,
    assert_cases,
    assert_logprobs,
    hooks_allowed,
    vector,
)
from tests.support.truth import generate, token_prompt


def assert_engine_is_plain(llm, engine):
    assert_logprobs(engine.path, generate(llm, PROMPT, 2, **REPORTED)[0], [])


@pytest.mark.engine(*LLAMAS[:2], MIXTRAL, TP, PP)
def test_what_a_hook_returns_replaces_its_rows(llm, engine):
    added = vector(128)

    def by_place(rows):
        rows.values += added.to(rows.values) * (rows.position[:, None] - rows.layer)
        return rows.values

    def by_place_by_hand(layer):
        return lambda values: values + added * (torch.arange(len(values))[:, None] - layer)

    cases = {
        "by place": (
            Hook(by_place, layers=[1, 2]),
            [Change("resid_post", layer, by_place_by_hand(layer)) for layer in (1, 2)],
        ),
        "heads, as numpy": (
            Hook(lambda rows: rows.values.cpu().numpy()[:, ::-1], "z", 2, positions="sampling"),
            Change("z", 2, lambda z: z.view(-1, 4, 32).flip(1).flatten(1), slice(5, None)),
        ),
        "after a steer": (
            [Steer(1, added), Hook(lambda rows: rows.values.clamp(-1, 1), layers=1)],
            [adding("resid_post", 1, added), Change("resid_post", 1, lambda x: x.clamp(-1, 1))],
        ),
        "only looking": (Hook(lambda rows: None, "attn_out"), []),
    }
    if llm.model_config.is_moe:
        mask = torch.tensor([0, 1, 2])
        cases["minus infinity"] = (
            Hook(lambda rows: rows.values.index_fill(1, mask, -torch.inf), "router_logits", 1),
            Change("mask", 1, mask.tolist()),
        )
    with hooks_allowed(llm, engine):
        assert_cases(llm, engine.path, cases)


@pytest.mark.engine(TP)
def test_all_ranks_take_the_result_of_a_random_hook(llm, engine):
    def shake(rows):
        noise = torch.as_tensor(np.random.default_rng().normal(size=rows.values.shape)).float()
        rows.save(noise=noise)
        return rows.values + noise.to(rows.values)

    with hooks_allowed(llm, engine), intervene(llm, Hook(shake, layers=0)) as block:
        (output,) = generate(llm, PROMPT, 3, **REPORTED)
    noise = torch.tensor(block.saved["noise"].sel(layer=0).values)
    assert_logprobs(engine.path, output, [Change("resid_post", 0, lambda x: x + noise)])


@pytest.mark.engine(*LLAMAS, MIXTRAL, TP, PP)
def test_saved_results_come_back_labelled_and_once(llm, engine):
    def note_labels(rows):
        rows.save(told=torch.stack([rows.request, rows.position, rows.token_id], 1))

    given = [Hook(note_norms), Hook(note_labels, layers=-1)]
    with hooks_allowed(llm, engine), capture(llm, interventions=given) as trace:
        generate(llm, [PROMPT, token_prompt(70)], 3)
        assert trace.saved["norm"].sizes == {"token": 80, "layer": 4}
        generate(llm, DONOR, 2)
    assert_saved_once(trace)
    labels = [trace.dataset[name] for name in ("request", "position", "token_id")]
    np.testing.assert_array_equal(trace.saved["told"].sel(layer=3).T, labels)


@pytest.mark.engine(LLAMA)
def test_a_name_saved_at_several_sites_or_for_some_rows_loses_nothing(llm):
    sites = [f"model.layers.{layer}.mlp" for layer in range(4)]

    def note_signs(rows):
        rows.save(sign=rows.values[:, :2] > 0)

    given = [
        Hook(note_norms, "model.layers.?.mlp"),
        Hook(note_signs, "attn_out", 1, positions=0),
        Hook(note_signs, "attn_out", 2, positions=[0, 1]),
    ]
    with capture(llm, sites=["mlp_out", "attn_out"], interventions=given) as trace:
        generate(llm, PROMPT, 2)
    norm, sign, rows = trace.saved["norm"], trace.saved["sign"], trace.dataset
    assert (norm.dims, list(norm.site)) == (("token", "site"), sites)
    np.testing.assert_allclose(norm, np.linalg.norm(rows.mlp_out, axis=-1), rtol=1e-5)
    expected = (rows.attn_out.values[:2, 1:3, :2] > 0).astype(float)
    expected[1, 0] = np.nan
    assert sign.dims == ("token", "layer", "sign_0")
    np.testing.assert_array_equal(sign, expected)


@pytest.mark.engine(MIXTRAL_HERE)
def test_in_one_process_a_hook_is_the_users_own_object(llm):
    seen, lock = [], threading.Lock()

    def look(rows):
        with lock:
            seen.append((rows.site, rows.layer, rows.position.tolist(), rows.values.shape))

    assert describe(llm).facts["Hook"] == "allowed"
    with intervene(llm, Hook(look, "k", 2, requests=1, positions="sampling")) as block:
        generate(llm, [DONOR, PROMPT], 2)
    assert seen == [("k", 2, [5], (1, 2, 32)), ("k", 2, [6], (1, 2, 32))]
    assert block.saved == {}


def at_the_third_step(rows):
    if 7 in rows.position:
        raise KeyError("planted")


def in_place(rows):
    rows.values[:, 0] = 0


FAULTS = [
    (at_the_third_step, r"(?s)at_the_third_step on z of layer 2 raised KeyError.*raise KeyError"),
    (lambda rows: sys.exit(3), r"(?s)raised SystemExit: 3.*lambda rows: sys\.exit"),
    (lambda rows: rows.values[:, 1], r"returned shape \(6, 32\).* of shape \(6, 4, 32\)"),
    (lambda rows: 0.0, "returned a float"),
    (lambda: None, "takes 0 positional arguments"),
    (in_place, "changed rows.values and returned None"),
    (lambda rows: rows.values / 0, "NaN, an infinity .* at z of layer 2"),
    (lambda rows: rows.save(mean=rows.values.mean()), "one entry for each of the 6 rows"),
    (lambda rows: rows.save(own=torch.eye(len(rows.values))), "Use a name for each shape"),
]


@pytest.mark.engine(MIXTRAL_HERE, TP, PP, timeout=120)
def test_a_faulty_hook_gives_its_own_error_and_the_engine_lives(llm, engine):
    with hooks_allowed(llm, engine):
        for function, message in FAULTS:
            given = [Hook(function, "z", 2), Steer(3, vector(128), site="q")]
            with pytest.raises(LensError, match=message) as caught, intervene(llm, given):
                generate(llm, PROMPT, 5)
            assert "site-packages" not in str(caught.value)
        with pytest.raises(HookError, match="earlier hook"), intervene(llm, [Hook(note_norms)] * 2):
            generate(llm, PROMPT, 1)
    assert_engine_is_plain(llm, engine)


@pytest.mark.engine(MIXTRAL)
def test_a_capture_keeps_no_request_whose_hook_failed(llm, engine):
    with (  # noqa: PT012
        hooks_allowed(llm, engine),
        pytest.raises(HookError, match=r"(?s)raise KeyError.*keeps 1 whole requests"),
        capture(llm, interventions=Hook(at_the_third_step)) as trace,
    ):
        generate(llm, PROMPT, 2)
        generate(llm, PROMPT, 5)
    assert (list(trace.requests.output_tokens), trace.complete) == ([2], False)


@pytest.mark.engine(MIXTRAL_HERE)
def test_saving_has_a_limit(llm, monkeypatch):
    monkeypatch.setattr("lensvllm.engine.worker.interventions.user_hooks.MOST_SAVED_BYTES", 1000)
    everything = Hook(lambda rows: rows.save(values=rows.values))
    with pytest.raises(HookError, match="record the site"), intervene(llm, everything):
        generate(llm, PROMPT, 1)


class Witness:
    """A hook that makes a folder when it is unpickled."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, rows):
        return None

    def __setstate__(self, state):
        state["folder"].mkdir()


@pytest.mark.engine(MIXTRAL, TP)
def test_without_vllms_switch_no_worker_unpickles_a_hook(llm, engine, tmp_path, monkeypatch):
    hook, switch = Hook(Witness(tmp_path / "unpickled")), "VLLM_ALLOW_INSECURE_SERIALIZATION=1"
    assert switch in describe(llm).facts["Hook"]
    # The worker's own setting counts, and the client's does not.
    monkeypatch.setenv(*switch.split("="))
    with pytest.raises(LensError, match=f"To allow it: .*{switch}"), intervene(llm, hook):
        pytest.fail("the block was entered")
    monkeypatch.setattr("lensvllm.engine.client.hook_code.why_no_hooks", lambda *_: None)
    with pytest.raises(LensError, match="This worker unpickles no code"), intervene(llm, hook):
        pytest.fail("the block was entered")
    monkeypatch.undo()
    assert list(tmp_path.iterdir()) == []
    with hooks_allowed(llm, engine), intervene(llm, hook):
        assert (tmp_path / "unpickled").is_dir()
    assert_engine_is_plain(llm, engine)


@pytest.mark.engine(TP)
def test_a_hook_that_cannot_travel_is_refused_with_the_reason(llm, engine, monkeypatch):
    module = types.ModuleType("only_in_the_client")
    exec("def hook(rows): pass", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    refused = [(lambda rows: llm, "cannot be sent"), (module.hook, "travels by name")]
    with hooks_allowed(llm, engine):
        for function, message in refused:
            with pytest.raises(LensError, match=message), intervene(llm, Hook(function)):
                pytest.fail("the block was entered")
    assert_engine_is_plain(llm, engine)


CELLS = [
    """
import sys
sys.path.insert(0, {root!r})
from tests.support.engines import Engine
from tests.support.host import _build
llm = _build(Engine("llama", tp=2))
""",
    """
from lensvllm import Hook, LensError, intervene
from tests.support.treated import PROMPT, REPORTED, adding, assert_logprobs, generate, vector
direction = vector(128)

def helper(values, position):
    return values + direction.to(values) * (1 // int(position < 8))

def nudge(rows):
    rows.save(norm=rows.values.norm(dim=-1))
    return helper(rows.values, rows.position.max())
""",
    """
try:
    with intervene(llm, Hook(nudge, layers=1)):
        generate(llm, PROMPT, 9)
except LensError as error:
    print(error)
with intervene(llm, Hook(nudge, layers=1)) as block:
    (output,) = generate(llm, PROMPT, 3, **REPORTED)
assert_logprobs(llm.model_config.model, output, [adding("resid_post", 1, direction)])
assert block.saved["norm"].position.values.tolist() == list(range(8))
llm.llm_engine.engine_core.shutdown()
""",
]


@pytest.mark.starts_engine
@pytest.mark.long
def test_a_hook_from_a_notebook_cell_runs_on_two_ranks_and_shows_its_own_lines(tmp_path, request):
    assert Engine("llama").path
    variables = {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1", "GLOO_SOCKET_IFNAME": "lo"}
    variables |= {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}
    cells = [CELLS[0].format(root=str(request.config.rootpath)), *CELLS[1:]]
    shown = printed(run_notebook(cells, tmp_path, environment=variables))
    shown = shown[shown.index("The hook nudge on resid_post of layer 1 raised ZeroDivisionError") :]
    assert "return helper(rows.values, rows.position.max())" in shown
    assert "return values + direction.to(values) * (1 // int(position < 8))" in shown
