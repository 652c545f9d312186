# The public names. Type checkers read this file, and so does lazy_loader.
from . import errors as errors
from . import reference as reference
from .corpus.collect import collect as collect
from .cost.estimate import estimate_cost as estimate_cost
from .errors import LensError as LensError
from .errors import LensWarning as LensWarning
from .experiments.batch_sensitivity import batch_sensitivity as batch_sensitivity
from .experiments.check import check as check
from .experiments.compare import compare as compare
from .experiments.knock_out import knock_out as knock_out
from .experiments.patching_sweep import patching_sweep as patching_sweep
from .experiments.replay.replay import replay as replay
from .interventions.definitions import Ablate as Ablate
from .interventions.definitions import BiasRouter as BiasRouter
from .interventions.definitions import ForceRouting as ForceRouting
from .interventions.definitions import Hook as Hook
from .interventions.definitions import MaskExperts as MaskExperts
from .interventions.definitions import Patch as Patch
from .interventions.definitions import ScaleExperts as ScaleExperts
from .interventions.definitions import Steer as Steer
from .ranges.activation_ranges import activation_ranges as activation_ranges
from .ranges.activation_ranges import open_ranges as open_ranges
from .recording.capture import capture as capture
from .recording.describe import describe as describe
from .recording.intervene import intervene as intervene
from .recording.unembed import unembed as unembed
from .trace import Trace as Trace
from .trace import open_trace as open_trace

__version__: str
