"""Finds and runs the examples in the package's docstrings.

An example sees the public names of ``lensvllm``, those of its own module, and the attributes of
``Offline`` or ``WithEngine``. It gets an engine only if it uses something that ``Offline`` lacks.

Output is compared where the docstring shows some, and ``...`` in it matches anything. Other values
are still computed and shown, and an intervention among them is applied to the engine.
"""

import ast
import contextlib
import doctest
import importlib
import io
import re
import shutil
import tempfile
import warnings
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from unittest import mock

import xarray as xr

import lensvllm
from tests.support.cache import ROOT
from tests.support.engines import Engine
from tests.support.hub import fetch
from tests.support.saes import plain_weights
from tests.support.truth import generate, greedy
from tests.views.cases import pictured

DEEP = Engine("deep_moe")
GPT2 = "openai-community/gpt2"
SAMPLE = ROOT / "notebooks" / "data" / "sample.zarr"
# The sample has one layer of the stream, no lens, no queries or keys, and nothing saved by hooks.
NOT_IN_THE_SAMPLE = {"layer_similarity", "logit_lens", "attention", "saved"}
NOT_IN_THE_SAMPLE |= {"head_scores", "token_logprobs"}
MODULES = {"IPython": "IPython.display", "re": "re", "torch": "torch", "warnings": "warnings"}
TEXTS = {
    "code": ["def add(first, second): return first + second", "for x in y: print(x)"],
    "prose": ["Once upon a time there was a small model.", "The capital of Japan is Tokyo."],
}


class Offline:
    """What any example may use. ``trace`` is a copy of the sample."""

    def __init__(self, folder):
        self._folder = folder

    @cached_property
    def trace(self):
        return lensvllm.open_trace(shutil.copytree(SAMPLE, self._folder / "sample.zarr"))

    @cached_property
    def code_less_prose(self):
        means = self.trace.pool().groupby("domain").mean()
        return means.sel(domain="code") - means.sel(domain="prose")

    @cached_property
    def pictured(self):
        return pictured(self._folder / "pictured.zarr")

    @cached_property
    def weights(self):
        return plain_weights(self.trace.dataset.sizes["hidden"], 16)

    @cached_property
    def sae(self):
        layer = int(self.trace.dataset.layer[-1])
        return lensvllm.SAE(self.weights, layer=layer, k=8, subtract_b_dec=True)

    @cached_property
    def encoded(self):
        with warnings.catch_warnings(action="ignore"):
            return self.trace.encode({"res": self.sae})

    snapshot = property(lambda self: self.trace._snapshot)
    explorer = property(lambda self: self.trace.explore())
    domains = property(lambda self: self.trace.requests.domain.tolist())
    gpt2 = property(lambda self: lensvllm.reference.load_model(GPT2))
    DataLoader = property(lambda self: importlib.import_module("torch.utils.data").DataLoader)

    def _write(self, name):
        """Make a file that an example opens."""
        if name.endswith(".csv"):
            Path(name).write_text("prompt,domain\nOnce upon a time,prose\nx = 1,code\n")
        elif name == "ranges.zarr":
            self.ranges.save(name)
        else:
            self.trace.save(name, progress=False)


class WithEngine(Offline):
    """What an example may use beside ``llm``, an MoE of 14 layers whose first is dense."""

    def __init__(self, llm):
        super().__init__(Path(tempfile.mkdtemp()))
        self._llm = llm

    llm = property(lambda self: self._llm)
    SamplingParams = property(lambda self: importlib.import_module("vllm").SamplingParams)
    programs, stories = TEXTS.values()
    prompts = texts = calibration_prompts = programs + stories
    domains = ("code", "code", "prose", "prose")

    def _capture(self, prompts, **options):
        with lensvllm.capture(self.llm, **options) as trace:
            generate(self.llm, prompts)
        return trace

    @cached_property
    def _norms(self):
        return lensvllm.Hook(lambda rows: rows.save(norm=rows.values.norm(dim=-1)), layers=3)

    @cached_property
    def trace(self):
        sites = ["resid_post", "attn_out", "router", "q", "k", "z", "lens", "logprobs"]
        trace = self._capture(self.prompts, sites=sites, interventions=self._norms)
        return trace.label(domain=list(self.domains))

    @cached_property
    def block(self):
        with lensvllm.intervene(self.llm, self._norms) as block:
            generate(self.llm, self.prompts)
        return block

    @cached_property
    def a(self):
        return self._capture(self.prompts, sites=["resid_post", "router", "logprobs"])

    @cached_property
    def b(self):
        """A trace that parts from ``a``."""
        steer = lensvllm.Steer(2, self.direction, scale=2.0, match_norm=True)
        sites = ["resid_post", "router", "logprobs"]
        return self._capture(self.prompts, sites=sites, interventions=steer)

    in_float32 = final = clean = rollout = rollouts = property(lambda self: self.a)
    in_bfloat16 = early_checkpoint = property(lambda self: self.b)
    alone = property(lambda self: self._capture(self.prompts[:1]))
    batched = property(lambda self: self._capture(self.prompts[:1] * 20))
    comparison = property(lambda self: lensvllm.compare(self.a, self.b))
    trainer_model = property(lambda self: lensvllm.reference.load_model(DEEP.path))

    happy = property(lambda self: self.a.pool().sel(layer=12).values[0])
    sad = property(lambda self: self.a.pool().sel(layer=12).values[-1])
    direction = refusal = property(lambda self: self.happy - self.sad)

    @cached_property
    def ranges(self):
        with lensvllm.activation_ranges(self.llm) as ranges:
            generate(self.llm, self.prompts, 1)
        return ranges

    @cached_property
    def sweep(self):
        prompts = "The capital of France is", "The capital of Japan is"
        return lensvllm.patching_sweep(self.llm, *prompts, (" Paris", " Tokyo"), layers=[0, 12])

    @cached_property
    def parts(self):
        return lensvllm.attribute(self.llm, self.prompts, (" Paris", " Tokyo"))

    @cached_property
    def scores(self):
        return lensvllm.score(self.llm, self.prompts, " Paris")

    @cached_property
    def steered(self):
        return lensvllm.steering_sweep(self.llm, "Hi", self.direction, layers=3, params=greedy(2))

    @cached_property
    def _knock_out(self):
        return lensvllm.knock_out(self.llm, self.trace, TEXTS, controls=1)

    @cached_property
    def _sensitivity(self):
        return lensvllm.batch_sensitivity(self.llm, self.prompts[0], (1, 20), max_tokens=2)

    def _result(self, module):
        """``result`` is that of the experiment which the module is about."""
        return self._knock_out if "knock_out" in module else self._sensitivity


_with_engine = cache(WithEngine)


@dataclass(frozen=True)
class Docstring:
    module: str
    name: str
    text: str

    def __str__(self):
        return f"{self.module.removeprefix('lensvllm.')}:{self.name}"

    @property
    def examples(self):
        return doctest.DocTestParser().get_examples(self.text, str(self))

    @property
    def needs_hub(self):
        return any(GPT2 in e.source or "gpt2" in _names(e, ast.Load) for e in self.examples)

    @property
    def needs_engine(self):
        engine_only = {*dir(WithEngine), "result"} - {*dir(Offline)}
        for example in self.examples:
            if _names(example, ast.Load) & engine_only or "open_ranges(" in example.source:
                return True
            if NOT_IN_THE_SAMPLE & set(re.findall(r"\.(\w+)", example.source)):
                return True
            if self.module.startswith("lensvllm.interventions") and not example.want:
                return True
            engine_only -= _names(example, ast.Store)
        return False


def _names(example, use):
    nodes = ast.walk(ast.parse(example.source))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, use)}


def _with_examples(node, name=""):
    for child in ast.iter_child_nodes(node):
        match child:
            case ast.Expr(ast.Constant(str(text))) if ">>>" in text:
                yield name, text
            case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
                yield from _with_examples(child, f"{name}.{child.name}".lstrip("."))
            case ast.stmt():
                yield from _with_examples(child, name)


def docstrings():
    """Every docstring with an example. Reading the source also finds those of attributes."""
    for path in sorted((ROOT / "lensvllm").rglob("*.py")):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        if ">>>" in (source := path.read_text()):
            yield from (Docstring(module, *found) for found in _with_examples(ast.parse(source)))


def run(docstring, folder, llm=None):
    """Run a docstring's examples in ``folder``, and fail at the first that is wrong."""
    if docstring.needs_hub:
        fetch(GPT2)
    given = Offline(folder) if llm is None else _with_engine(llm)
    variables = {}
    with contextlib.chdir(folder), warnings.catch_warnings():
        for example in docstring.examples:
            assert not example.options, f"An example takes no doctest directive: {example.source}"
            for name in _names(example, ast.Load) - variables.keys():
                variables |= _look_up(name, given, docstring.module)
            if re.search(r"\b(open_\w+|read_prompt_file)\(", example.source):
                for name in re.findall(r'"(\w+\.(?:zarr|csv))"', example.source):
                    if not Path(name).exists():
                        given._write(name)
            _run_example(example, variables, llm)


def _look_up(name, given, module):
    if name == "result" and isinstance(given, WithEngine):
        return {name: given._result(module)}
    if name in MODULES:
        return {name: __import__(MODULES[name])}
    if name == "lensvllm":
        return {name: lensvllm}
    owners = given, lensvllm, importlib.import_module(module)
    return next(({name: getattr(owner, name)} for owner in owners if name in dir(owner)), {})


def _run_example(example, variables, llm):
    values = []

    def show(value):
        if value is not None:
            values.extend(value if isinstance(value, tuple) else [value])
            print(repr(value))

    with mock.patch("sys.displayhook", show), contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(example.source, f">>> {example.source.strip()}", "single"), variables)
    if example.want:
        got, flags = printed.getvalue(), doctest.ELLIPSIS | doctest.DONT_ACCEPT_TRUE_FOR_1
        same = doctest.OutputChecker().check_output(example.want, got, flags)
        assert same, f">>> {example.source}shows\n{example.want}but gives\n{got}"
        return
    for value in values:
        if isinstance(value, xr.DataArray | xr.Dataset):
            value.compute()
        elif type(value).__module__.startswith("lensvllm.interventions"):
            with lensvllm.intervene(llm, value):
                generate(llm, WithEngine.prompts)
