"""What passes between a notebook and a server, as MessagePack. Decoding checks every type."""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct

from lensvllm import errors
from lensvllm.engine.discovery.model_facts import EngineSettings, ModelFacts
from lensvllm.engine.protocol import PIECE_BYTES, EditRun, FeatureRead, pack, unpack
from lensvllm.plan.conversation import Chat
from lensvllm.plan.features import MOST_SETS, FeatureSet
from lensvllm.plan.tokens import UNBOUNDED
from lensvllm.spool.fields import Field
from lensvllm.spool.files import Extent

ROOT = "/v1/lensvllm"
"""vLLM's ``--api-key`` guards only the paths that begin with ``/v1``."""
SECRET_HEADER, VERSION_HEADER = "x-lensvllm-secret", "x-lensvllm-version"
MOST_BODY_BYTES = 32 << 20
_MOST_LOGITS = 1 << 25

STATUSES: dict[type, int] = {
    errors.AccessError: 403,
    errors.BlockEndedError: 410,
    errors.TooLargeError: 413,
    errors.ServerBusyError: 429,
    errors.UsageError: 400,
    errors.LensError: 500,
}

Count = Annotated[int, Meta(ge=0, le=UNBOUNDED)]
Position = Annotated[int, Meta(ge=-UNBOUNDED, le=UNBOUNDED)]
Name = Annotated[str, Meta(max_length=256)]
Numbers = Annotated[list[Count], Meta(max_length=1 << 18)]


def status_of(error: errors.LensError) -> int:
    return next(status for kind, status in STATUSES.items() if isinstance(error, kind))


def most_vectors(facts: ModelFacts, results: int) -> int:
    """How many the head reads in one call, during which the engine takes no step."""
    by_size = PIECE_BYTES // (4 * max(facts.hidden, 2 * results))
    return max(min(_MOST_LOGITS // facts.vocabulary_size, by_size), 1)


class Message(Struct, forbid_unknown_fields=True):
    pass


class Array(Message):
    dtype: Literal["float32", "int32", "int64", "uint8", "bool"]
    shape: Annotated[list[Annotated[int, Meta(ge=1)]], Meta(max_length=3)]
    data: bytes

    def __post_init__(self) -> None:
        if len(self.data) != math.prod(self.shape) * np.dtype(self.dtype).itemsize:
            raise ValueError("an array's data does not fit its shape")

    @classmethod
    def of(cls, values: np.ndarray) -> Array:
        return cls(**pack(values))

    def to_numpy(self) -> np.ndarray:
        return unpack({"dtype": self.dtype, "shape": self.shape, "data": self.data})


class ModelReply(Message):
    """All that a ``ModelFacts`` is made of."""

    id: str
    """It changes with the weights."""
    model: str
    workers: list[dict[str, Any]]
    settings: EngineSettings
    answers: dict[str, list[Any]]
    bos_token_id: int | None
    engines: int
    lease_seconds: float

    def facts(self) -> ModelFacts:
        return ModelFacts(self.model, self.workers, self.settings, self.answers.__getitem__)


class Text(Message):
    text: Annotated[str, Meta(max_length=4096)]


class RecordingSpec(Message):
    sites: Annotated[list[Name], Meta(max_length=1024)]
    layers: Numbers
    moe_layers: Numbers
    tokens: Name
    pooled: bool
    candidates: int
    logit_tokens: Numbers
    direction_names: list[int | Name]
    directions: Array | None
    has_bias: bool = False
    """The directions are a linear model's weights, with its bias last."""
    features: Annotated[list[FeatureSet], Meta(max_length=MOST_SETS)] = []


class EditSpec(Message):
    kind: Literal[
        "add",
        "add_normed",
        "set",
        "project_out",
        "clamp",
        "encode",
        "decode",
        "mask",
        "scale",
        "force",
    ]
    site: Name
    layer: Count | None
    values: Array | None
    columns: Numbers | None
    bounds: tuple[float | None, float | None] | None = None
    features: FeatureRead | None = None


class Slice(Message):
    start: Position | None
    stop: Position | None
    step: Position | None


class TargetSpec(Message):
    """Which rows of any request an intervention changes. See ``interventions/targets.py``."""

    kind: Name
    positions: Name | Slice | list[Position]
    first: Count
    count: Count | None
    source_positions: list[Count] | None


class InterventionSpec(Message):
    name: Name | None
    target: TargetSpec
    edits: list[EditSpec]


class BlockSpec(Message):
    model_id: Name
    recording: RecordingSpec | None
    interventions: list[InterventionSpec]
    compiled: bool


class BlockReply(Message):
    key: str
    """It is part of the block's URLs."""
    secret: str
    fields: list[tuple[Field, ...]]
    """Of each pipeline stage that records."""


class Submitted(Message):
    """A request that the block has taken."""

    id: str
    prompt_ids: Array
    fields: dict[str, Any]
    """The other fields of a ``Request`` that are known by now."""
    runs: list[EditRun]
    chat: Chat | None


class Finished(Message):
    id: str
    reason: str
    output_ids: list[int]
    output: str | None


class Copied(Message):
    """How far the notebook has one worker's spool."""

    rank: Count
    segment: Count
    rows: Count


class EngineCursor(Message):
    steps: Count
    spools: Annotated[list[Copied], Meta(max_length=256)]


class Cursor(Message):
    """What the notebook has. The server keeps all the rest, so a lost reply loses nothing."""

    submitted: Count
    finished: Count
    engines: Annotated[list[EngineCursor], Meta(max_length=1024)]


class EngineNews(Message):
    steps: list[dict[str, Any]]
    extents: list[tuple[int, Extent]]
    """By rank."""


class News(Message):
    """The spools have every row of the ``finished``, and none of a request not ``submitted``."""

    submitted: list[bytes]
    finished: list[bytes]
    engines: list[EngineNews]
    failure: dict[str, Any] | None


class Piece(Message):
    engine: Count
    rank: Count
    segment: Count
    part: Literal["rows", "log"]
    offset: Count
    size: Count


class WeightsPiece(Message):
    """Some float32 values of one flattened tensor of an SAE."""

    sae: Name
    name: Name
    offset: Annotated[int, Meta(ge=0, le=1 << 48)]
    data: bytes


class Unembed(Message):
    vectors: Array
    targets: Array
    candidates: int
    logit_tokens: Numbers
    norm: bool
