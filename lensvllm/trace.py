"""``Trace``: the object through which users reach the store, the analyses and the views."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from lensvllm.analysis.activations.accessor import Activations
from lensvllm.analysis.activations.attention import attention
from lensvllm.analysis.activations.head_scores import head_scores
from lensvllm.analysis.activations.logit_lens import logit_lens
from lensvllm.analysis.activations.pooling import pool
from lensvllm.analysis.activations.probes import fit_probes
from lensvllm.analysis.activations.saved import labelled
from lensvllm.analysis.activations.token_logprobs import token_logprobs
from lensvllm.analysis.features.encoding import encode
from lensvllm.analysis.routing.accessor import Experts
from lensvllm.analysis.rows import images
from lensvllm.analysis.rows.batches import MEMORY, Batches
from lensvllm.analysis.rows.groups import By
from lensvllm.analysis.rows.labelling import request_edits, token_edits
from lensvllm.analysis.rows.search import search
from lensvllm.analysis.rows.select import select
from lensvllm.analysis.rows.spans import Spans, span_edits
from lensvllm.analysis.steps.costs import step_costs
from lensvllm.errors import NoSuchRequestError, WrongTypeError
from lensvllm.plan.argument_aliases import NOT_GIVEN, one_spelling
from lensvllm.plan.arguments import flag, integer, is_integer, items, plain, short, valid_text
from lensvllm.plan.routing import RoutingRule
from lensvllm.plan.urls import HasBaseUrl
from lensvllm.plan.vocabulary import Vocabulary
from lensvllm.store.copy import copy_snapshot, warn_of_whole_texts
from lensvllm.store.joined import JoinedSource
from lensvllm.store.location import Location, StoreLike
from lensvllm.store.saved import selected_saved
from lensvllm.store.snapshot import Snapshot
from lensvllm.store.source import Source
from lensvllm.views.explorer.options import ExploreOptions, takes_options
from lensvllm.views.features import Features, FeaturesByName
from lensvllm.views.probes import Probes
from lensvllm.views.run_cost import RunCost
from lensvllm.views.summaries.render import Summarized, Summary
from lensvllm.views.summaries.trace import summarize

# These load on first use, so that recording and analysis never import plotly or ipywidgets.
if TYPE_CHECKING:
    from PIL.Image import Image

    from lensvllm.views.explorer.widget import Explorer, Widgets
    from lensvllm.views.figures.accessor import Plots


class Trace(Summarized, HasBaseUrl):
    """Recorded rows and the requests they belong to. ``capture`` and ``open_trace`` make one.

    >>> trace = open_trace("run.zarr")
    >>> trace[0].resid_post.sel(layer=12, position=3)
    """

    def __init__(self, source: Source, selection: Snapshot | None = None) -> None:
        self._source = source
        self._selection = selection

    @property
    def _snapshot(self) -> Snapshot:
        whole = self._source.snapshot()
        if self._selection is None:
            return whole
        # New labels and commits replace the arrays; the selection itself stays as it was made.
        if self._selection.stored is not whole.stored:
            self._selection = replace(self._selection, stored=whole.stored)
        return self._selection

    @property
    def dataset(self) -> xr.Dataset:
        """Every row, as a lazy ``xarray.Dataset``.

        >>> trace.dataset.resid_post.sel(layer=12).mean("token").compute()
        """
        return self._snapshot.dataset.copy()

    @property
    def requests(self) -> pd.DataFrame:
        """One line a request, indexed by its number: texts, lengths, settings and labels.

        Common sampling settings have columns, with -1 or NaN where unset. All are JSON in
        ``settings``. A setting beyond a signed 64-bit integer, such as a seed, is refused.

        >>> trace.requests[["prompt", "output", "finish_reason"]]
        """
        return self._snapshot.requests.copy()

    @property
    def steps(self) -> pd.DataFrame:
        """One line an engine step: its work, its time, and each worker's memory and CPU use.

        >>> trace.steps[["tokens", "requests", "eager", "seconds", "peak_memory_0", "cpu_0"]]
        """
        snapshot = self._snapshot
        workers = snapshot.workers.pivot(index="step", columns="rank")
        return snapshot.steps.join(workers.set_axis([f"{n}_{r}" for n, r in workers], axis=1))

    @property
    def saved(self) -> dict[str, xr.DataArray]:
        """What hooks saved of these requests, by name. It is read from the store into memory.

        >>> trace.saved["norm"].sel(layer=3)
        """
        return labelled(selected_saved(self._snapshot))

    @property
    def path(self) -> str:
        """Where the store lies. In a join, ``requests.source`` names each store.

        >>> open_trace(trace.path)
        """
        return self._snapshot.stored.place

    @property
    def complete(self) -> bool:
        """Whether the last capture into this store ran to the end of its block without error.

        >>> open_trace("run.zarr").complete
        """
        return bool(self._snapshot.attributes["complete"])

    @property
    def vocabulary(self) -> Vocabulary:
        """The bytes and text of every token id, with no tokenizer.

        >>> trace.vocabulary.decode(trace.token_ids(0))
        """
        return self._snapshot.vocabulary

    @property
    def rules(self) -> dict[int, RoutingRule]:
        """How each recorded MoE layer chooses and weighs its experts, by layer number.

        >>> print(trace.rules[0])
        top 8 of 32 by softmax scores, renormalized
        """
        return dict(self._snapshot.rules)

    def token_ids(self, request: int) -> np.ndarray:
        """The whole prompt and output of the request with this number, whichever rows were kept.

        >>> trace.token_ids(0)[: trace.requests.prompt_tokens[0]]
        """
        snapshot = self._snapshot
        if (request := integer(request, "request")) not in snapshot.requests.index:
            raise NoSuchRequestError(
                f"This trace has no request {request!r}; trace.requests.index lists its requests."
            )
        return snapshot.token_ids(request)

    def __len__(self) -> int:
        return len(self._snapshot.requests)

    def __getitem__(self, index: int) -> xr.Dataset:
        """The rows of the ``index``-th request, indexed by ``position``."""
        if not is_integer(index := plain(index)):
            raise WrongTypeError(
                f"trace[{short(index)}] needs an integer. For a site use trace.dataset[name], and "
                "for several requests trace.select(request=[...])."
            )
        snapshot = self._snapshot
        numbers = snapshot.requests.index
        if not -len(numbers) <= index < len(numbers):
            raise NoSuchRequestError(
                f"trace[{short(index)}] is out of range: the trace has {len(numbers)} requests."
            )
        return snapshot.request_rows(index)

    def __iter__(self) -> Iterator[xr.Dataset]:
        return (self[index] for index in range(len(self)))

    def select(self, /, *, where: Any = None, **conditions: Any) -> Trace:
        """A narrower lazy trace that keeps the request numbers. All conditions must hold.

        A name is a label, a row coordinate, a column of ``requests``, ``layer`` or ``moe_layer``.
        A condition is a value, a list, a range, a slice (without its stop) or a function of one
        value. ``where`` is a mask over the rows, or a function from the dataset to such a mask.
        A negative ``position`` counts back from each request's last row in this trace.

        >>> trace.select(role="assistant", special=False)
        >>> trace.select(domain=["code", "math"], position=slice(1, None))
        >>> trace.select(where=trace.experts.margin().sel(moe_layer=3) < 1e-3)
        """
        return Trace(self._source, select(self._snapshot, where=where, **conditions))

    def search(self, text: str | re.Pattern[str]) -> Trace:
        """A selection: the rows under each match, in prompts and outputs, across tokens.

        A text is found in either case. A compiled regular expression is used as it is.

        >>> trace.search("the"), trace.search(re.compile("[0-9]+"))
        """
        return Trace(self._source, search(self._snapshot, text))

    def label(self, /, **labels: Any) -> Trace:
        """Store a value for each request, for ``select`` and every ``by=``. Returns this trace.

        Give one value a request, one a prompt (shared by its samples), a dict or Series by
        request number, or one value for all. ``None`` means no label. On a selection, other
        requests keep their values. A Series whose index may be a table's shuffled rows warns.

        >>> trace.label(domain=domains)
        >>> trace.select(request=[0, 2]).label(split="held out")
        """
        self._source.write_labels(request_edits(self._snapshot, labels))
        return self

    def label_tokens(self, /, **labels: Any) -> Trace:
        """Like ``label``, for rows: a value for each, one for all, or some by (request, position).

        >>> trace.label_tokens(digit=trace.dataset.token_text.str.isdigit())
        >>> trace.label_tokens(part={(0, 4): "subject", (0, 7): "object"})
        """
        self._source.write_labels(token_edits(self._snapshot, labels))
        return self

    def label_spans(self, name: str, spans: Spans, *, text: str = "prompt") -> Trace:
        """Label the tokens that overlap spans of characters in the ``"prompt"`` or ``"output"``.

        ``spans`` holds (request, start, stop) or (request, start, stop, value), or is a dict of
        such lists by request, a DataFrame with those columns, or a compiled regular expression.
        Without values the label is true inside the spans and false elsewhere. A second call
        replaces the spans in the texts that it names, and keeps those in other texts.

        >>> trace.label_spans("entity", [(0, 4, 16, "city")])
        >>> trace.label_spans("number", re.compile("[0-9]+"), text="output")
        """
        self._source.write_labels(span_edits(self._snapshot, name, spans, text))
        return self

    def pool(self, site: str = "resid_post", how: str = "mean") -> xr.DataArray:
        """One vector a request and layer: the ``"mean"`` of its selected rows, or the ``"last"``.

        >>> trace.select(layer=12, special=False).pool("resid_post", how="mean")
        """
        return pool(self._snapshot, site, how)

    def batches(
        self,
        site: str = "resid_post",
        layer: Any = None,
        *,
        size: int = 4096,
        seed: int | None = 0,
        memory: int = MEMORY,
        layers: Any = NOT_GIVEN,
    ) -> Batches:
        """One epoch of shuffled batches, each row once, holding about ``memory`` bytes at a time.

        A batch is a dict of numpy arrays: the site, ``request``, ``position``, ``token_id`` and
        every label. A list of layers keeps a dimension for them, ascending.

        >>> batches = trace.select(special=False).batches(layer=12, seed=0)
        >>> DataLoader(batches, batch_size=None, num_workers=4)
        """
        return Batches(self._snapshot, site, one_spelling(layer, layers), size, seed, memory)

    def logit_lens(self, request: int, *, positions: slice | None = None) -> xr.Dataset:
        """One request's lens sites by ``position``, with ``lens_token_text`` for their ids.

        >>> trace.logit_lens(0).lens_token_text.sel(candidate=0).to_pandas()
        """
        return logit_lens(self._snapshot, request, positions)

    def attention(
        self, request: Any, layer: Any, *, head: Any = None, positions: slice | None = None
    ) -> xr.DataArray:
        """(head, query, key): one layer's attention weights, computed from ``q`` and ``k``.

        ``positions`` and any selection narrow the queries; the keys are all that they saw. A list
        of requests or layers, or ``None`` for all, adds a dimension. NaN pads shorter requests.
        ``query`` and ``key`` are positions, with ``query_text`` and ``key_text``.

        >>> trace.attention(0, layer=12, positions=slice(-1, None)).idxmax("key")
        """
        return attention(self._snapshot, request, layer, head, positions)

    def head_scores(self) -> xr.Dataset:
        """(layer, head): each head's mean attention to four kinds of key, from ``q`` and ``k``.

        They are ``previous_token``, ``first_token``, ``duplicate_token`` (earlier copies of the
        query's token) and ``induction`` (what follows those). A mean is over the selected rows
        that have such a key, and its ``chance`` is what even attention gives.

        >>> trace.head_scores().previous_token.max("head")
        """
        return head_scores(self._snapshot)

    def token_logprobs(self) -> xr.DataArray:
        """(token): the log-probability of each row's own token, from the row before it.

        A sum over a selection is then that of its own tokens. Position 0 has NaN.

        >>> trace.select(generated=True).token_logprobs().groupby("request").sum()
        """
        return token_logprobs(self._snapshot)

    def probe(
        self,
        label: str,
        site: str = "resid_post",
        *,
        layers: Any = None,
        held_out: float = 0.25,
        penalty: float = 1.0,
        max_rows: int = 20_000,
        seed: int = 0,
        layer: Any = NOT_GIVEN,
    ) -> Probes:
        """Fit a linear probe for a label in each layer, and test it on other prompts.

        It is scikit-learn's logistic regression on standardized channels, or its ridge regression
        for a label of floats.

        Args:
            label: A label of requests or of tokens, with up to 64 classes.
            site: Any site with one vector a token and layer.
            layers: Default: all that the trace has.
            held_out: The share of prompts kept for the test. A prompt's rows, samples and repeats
                stay on one side.
            penalty: The strength of the L2 penalty.
            max_rows: The size of a random sample of the rows.
            seed: For all that is random.

        >>> trace.select(position=slice(1, None)).probe("domain", penalty=10.0)
        """
        options = one_spelling(layers, layer), held_out, penalty, max_rows, seed
        return Probes(fit_probes(self._snapshot, label, site, *options))

    def image(self, request: int | None = None, image: int = 0) -> Image:
        """The thumbnail of a request's image. ``None`` is the first request that has one.

        >>> pictured.image(request=1).size
        (40, 28)
        """
        return images.image(self._snapshot, request, image)

    def image_places(self) -> xr.Dataset:
        """For each row, which ``image`` of its request it is from, and where in it the row lies.

        ``x`` and ``y`` are its centre, and ``width`` and ``height`` its size, as shares of the
        image from its top left. They are NaN for text, and where the place is not known.

        >>> pictured.select(where=pictured.image_places().x < 0.5)
        """
        return images.image_places(self._snapshot)

    @property
    def experts(self) -> Experts:
        """Measures of routing.

        >>> trace.experts.utilization(by="domain")
        """
        return Experts(self._snapshot)

    @property
    def features(self) -> Mapping[str, Features]:
        """Measures of sparse features, under the names that ``features=`` or ``encode`` gave.

        >>> encoded.features["res"].dense()
        """
        return FeaturesByName(self._snapshot)

    def encode(
        self,
        features: Mapping[str, Any],
        store: StoreLike | None = None,
        *,
        sites: str | Iterable[str] | None = None,
        mode: str = "w-",
        progress: bool = True,
        context: bool = False,
    ) -> Trace:
        """Compute SAEs' features from stored activations, and return a new trace that has them.

        ``features`` and ``store`` are as for ``capture``. The new trace has these rows, requests
        and labels, and the ``sites`` that are named: by default all but the activations.
        ``context`` is as for ``save``.

        >>> trace.encode({"res": sae}).features["res"]
        """
        target = Location.temporary() if store is None else Location.parse(store)
        is_quiet = flag(context, "context") or store is None
        encode(self._snapshot, features, target, sites, mode, flag(progress, "progress"))
        if not is_quiet:
            warn_of_whole_texts(self._snapshot)
        return Trace(Source.open(target))

    @property
    def activations(self) -> Activations:
        """Measures of the residual stream and the other activation sites.

        >>> trace.activations.pca(layer=12)
        """
        return Activations(self._snapshot)

    def cost(
        self, *, peak_flops: float | None = None, peak_bandwidth: float | None = None
    ) -> RunCost:
        """The run's FLOPs and bytes, step by step, against one device's peaks per second.

        >>> trace.cost(peak_flops=989e12, peak_bandwidth=3.35e12).plot()
        """
        snapshot = self._snapshot
        return RunCost(snapshot, step_costs(snapshot, peak_flops, peak_bandwidth))

    @property
    def plot(self) -> Plots:
        """Plotly figures.

        >>> trace.plot.expert_utilization()
        """
        from lensvllm.views.figures.accessor import Plots

        return Plots(self._snapshot)

    @property
    def widgets(self) -> Widgets:
        """The explorer's panels, each on its own.

        >>> trace.widgets.text(layer=12, expert=7)
        """
        from lensvllm.views.explorer.widget import Widgets

        return Widgets(self._snapshot, partial(Trace, self._source))

    @takes_options(ExploreOptions)
    def explore(self, **options: Any) -> Explorer:
        """Linked panels: click a cell to read its tokens, and a token to follow it through layers.

        Args:
            layer: With ``expert``, ``feature`` or ``channel``, the cell to open on. By default,
                the expert or feature whose use varies most between passages.
            by: A label with 2 to 7 values, to compare experts or features by.
            filters: One value for each filter, as in ``{"domain": "code"}``.
            request: One request, to read in order.
            token: A request and a position. The text goes there, and a filter that hides it gives
                way.
            search: A text or a compiled pattern, as for ``trace.search``.
            page: Which page of the text.
            view: An entry of the ``show`` menu. ``column`` is then one of its columns.
            head: The head that colours the text. By default, the one that looks hardest at a token
                other than the first or its own.
            color: Your own numbers to colour the text by, such as ``probes.scores(trace)``: an
                array along ``token``, perhaps with layers and one more dimension of up to 128, or
                a label of numbers. Values of both signs are coloured around zero.
            beside: A second trace, such as a control, to show on the right.
            panels: Some of the names in ``trace.widgets``.

        >>> trace.explore(layer=12, expert=7, filters={"domain": "code"})
        """
        from lensvllm.views.explorer.widget import explore

        return explore(self._snapshot, partial(Trace, self._source), **options)

    def report(
        self,
        path: str | os.PathLike[str],
        *,
        by: By = None,
        title: str | None = None,
        theme: str = "light",
        interactive: bool = True,
        context: bool = False,
    ) -> Path:
        """Write one self-contained HTML page about this trace, and return its path.

        The page quotes a sample of the prompts and outputs. Its figures of activations use up to
        16,384 rows or 512 MiB.

        Args:
            path: A local file whose name ends in ``.html``.
            by: The label for facets and colours. By default, the first with 2 to 7 values.
            title: The heading.
            theme: ``"light"`` or ``"dark"``.
            interactive: ``False`` draws static figures, which saves the 5 MB of plotly.
            context: For a selection, also quote the text around its tokens.

        >>> trace.report("run.html", by="domain", theme="dark")
        """
        from lensvllm.views.report.page import write_report

        title = None if title is None else valid_text(title, "title")
        interactive, context = flag(interactive, "interactive"), flag(context, "context")
        return write_report(self._snapshot, path, by, title, theme, interactive, context)

    def save(
        self, store: StoreLike, *, mode: str = "w-", progress: bool = True, context: bool = False
    ) -> Trace:
        """Copy this trace, or this selection, to a store of its own and return the copy.

        Request numbers and labels are kept. ``mode="w"`` replaces an existing trace. The copy
        holds its requests' whole texts, with a warning if rows are left out, unless ``context``
        is true.

        >>> trace.save("run.zarr")
        """
        target, snapshot, context = Location.parse(store), self._snapshot, flag(context, "context")
        copy_snapshot(snapshot, target, mode, flag(progress, "progress"))
        if not context:
            warn_of_whole_texts(snapshot)
        return Trace(Source.open(target))

    def verify(self) -> None:
        """Read every chunk of the store. Raises ``DamagedStoreError`` naming each bad file.

        >>> open_trace("run.zarr").verify()
        """
        self._snapshot.stored.verify()

    def _summarize(self) -> Summary:
        return summarize(self._snapshot)


def open_trace(store: StoreLike | Sequence[StoreLike]) -> Trace:
    """Open a stored trace, from a path or an fsspec URL. It needs neither vLLM nor torch.

    A list of stores opens as one trace, in that order, with requests, prompts and steps
    renumbered and the label ``source`` naming each request's store.

    >>> open_trace("run.zarr").plot.expert_utilization()
    >>> open_trace(["job0.zarr", "job1.zarr"]).experts.counts(by="source")
    """
    if isinstance(store, Sequence) and not isinstance(store, str | bytes):
        parts = items(store, "store", "a path or a list of paths")
        return Trace(JoinedSource([Location.parse(part) for part in parts]))
    return Trace(Source.open(Location.parse(store)))
