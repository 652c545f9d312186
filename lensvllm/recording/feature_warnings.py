"""The warnings that a capture gives about its SAEs, each as early as it can."""

from __future__ import annotations

from lensvllm.analysis.features.fit import Fit
from lensvllm.errors import warn
from lensvllm.plan.recording import Recording
from lensvllm.store.request import Request


class FeatureWarnings:
    def __init__(self, recording: Recording, fits: list[Fit], bos: int | None) -> None:
        self._fits, self._unjudged, self._bos = fits, list(fits), bos
        self._want_bos = [sae.called for sae in recording.saes.values() if sae.wants_bos]
        for one in recording.layout.features:
            if doubt := recording.saes[one.name].centring_doubt():
                warn(doubt)

    def check_prompt(self, request: Request) -> None:
        if self._want_bos and self._bos is not None and request.prompt_ids[0] != self._bos:
            called, self._want_bos = self._want_bos[0], []
            warn(
                f"{called} was trained on texts that begin with the BOS token (id {self._bos}), "
                "and a prompt does not. Put it first, or leave position 0 out of your measures."
            )

    def check_rows(self) -> None:
        for fit in [fit for fit in self._unjudged if fit.is_decided]:
            self._unjudged.remove(fit)
            if misfit := fit.misfit():
                warn(misfit)

    def remaining(self) -> list[str]:
        notes = [*(fit.misfit() for fit in self._unjudged), *(fit.overflow() for fit in self._fits)]
        return [note for note in notes if note]
