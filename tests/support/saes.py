"""Small SAEs with random weights, built by the real libraries."""

import numpy as np

SIZE, K = 192, 12


def plain_weights(width, size=SIZE, seed=0):
    random = np.random.default_rng(seed)
    shapes = {"W_enc": (width, size), "b_enc": (size,), "W_dec": (size, width), "b_dec": (width,)}
    return {name: random.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}


def _scrambled(sae, seed):
    """The libraries start with zero biases and tied weights, which would hide mistakes."""
    import torch

    random = torch.Generator().manual_seed(seed)
    for name, weight in sae.named_parameters():
        noise = torch.randn(weight.shape, generator=random)
        scale = 0.1 if weight.ndim > 1 else 0.3
        weight.data = noise.abs() if "threshold" in name else noise * scale
    return sae.requires_grad_(False)


def sae_lens_sae(kind, hook="blocks.1.hook_resid_post", width=128, seed=0, about=(), **config):
    import sae_lens
    from sae_lens.registry import get_sae_class
    from sae_lens.saes.sae import SAEMetadata

    about = {"hook_name": hook, **dict(about)}
    if "transcoder" in kind:
        config = {"d_out": width, "apply_b_dec_to_input": False} | config
        about = {"hook_name_out": f"{hook.rsplit('.', 2)[0]}.hook_mlp_out"} | about
    config = {"d_in": width, "d_sae": SIZE, **({"k": K} if "topk" in kind else {}), **config}
    made, settings = get_sae_class(kind)
    sae = made(settings(**config, metadata=SAEMetadata(**about)))
    assert isinstance(sae, sae_lens.SAE)
    return _scrambled(sae, seed)


def sparsify_sae(width=128, seed=0, **config):
    import sparsify

    settings = sparsify.SaeConfig(**{"num_latents": SIZE, "k": K} | config)
    return _scrambled(sparsify.Sae(width, settings), seed)


def own_encoding(sae, rows):
    """(features, reconstruction, the reconstruction from no feature), by the SAE's own library."""
    import torch

    rows = torch.as_tensor(rows)
    if hasattr(sae, "num_latents"):
        from sparsify.utils import eager_decode

        values, ids, _ = sae.encode(rows)
        skipped = 0 if sae.W_skip is None else rows @ sae.W_skip.mT
        # Its decode would call Triton.
        decoded = eager_decode(ids, values, sae.W_dec.mT) + sae.b_dec + skipped
        dense = torch.zeros(len(rows), sae.num_latents).scatter_(1, ids, values)
        return dense, decoded, sae.b_dec
    decoded, dense = sae(rows), sae.encode(rows)
    return dense, decoded.flatten(1), sae.decode(0 * dense).flatten(1)


def assert_features(features, sae, rows, targets=None, tolerance=1e-4):
    """``features`` are those of the SAE's own library, for these rows."""
    dense, decoded, nothing = (one.numpy() for one in own_encoding(sae, rows))
    targets = (rows if targets is None else targets).reshape(len(rows), -1)
    assert dense.any()
    np.testing.assert_allclose(features.dense(), dense, atol=tolerance * abs(dense).max())
    np.testing.assert_array_equal(features.count, (dense != 0).sum(1))
    without = np.minimum(((targets - nothing) ** 2).sum(1), (targets**2).sum(1))
    error = ((targets - decoded) ** 2).sum(1) / without
    np.testing.assert_allclose(features.error, error, rtol=10 * tolerance)
    assert (np.diff(abs(features.values.values)) <= 0).all()
    np.testing.assert_array_equal(features.ids.values < 0, features.values.values == 0)
