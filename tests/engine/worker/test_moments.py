"""Running statistics equal those of all rows at once, however the rows arrive."""

import numpy as np
import torch

from lensvllm.engine.worker.ranges.moments import MomentTable


def test_a_large_mean_costs_the_variance_nothing_in_any_batching(monkeypatch):
    monkeypatch.setattr("lensvllm.engine.worker.ranges.moments.PIECE_VALUES", 64)
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(500, 4, generator=generator) + torch.tensor([0, 1e4, -1e4, 3])
    groups = torch.randint(2, (500,), generator=generator) * 2
    table = MomentTable([(1, 4), (3, 4)], torch.device("cpu"))
    for part in (slice(1), slice(1, 300), slice(300, None)):
        table.parts[0].add(rows[part])
        table.parts[1].add_by_group(rows, groups[part], torch.arange(500)[part])
    values = table.read(0, 16).reshape(4, 4, 4)
    for place, own in {0: rows, 1: rows[groups == 0], 3: rows[groups == 2]}.items():
        own = own.double().numpy()
        assert table.counts()[place] == len(own)
        np.testing.assert_array_equal(values[:2, place], [own.min(0), own.max(0)])
        np.testing.assert_allclose(values[2, place], own.mean(0), rtol=1e-6, atol=1e-6)
        np.testing.assert_allclose(values[3, place], own.var(0), rtol=1e-3)
    assert table.counts()[2] == 0


def test_a_nan_spoils_its_own_channel_and_is_never_passed_over():
    table = MomentTable([(1, 2), (2, 2)], torch.device("cpu"))
    for rows in (torch.tensor([[torch.nan, 1], [2, 2]]), torch.ones(2, 2)):
        table.parts[0].add(rows)
        table.parts[1].add_by_group(rows, torch.tensor([0, 1]))
    assert np.isnan(table.read(0, 6)).tolist() == [[True, False, True, False, False, False]] * 4
