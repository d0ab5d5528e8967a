"""The methods, and all that they are written with. docs/extending.md shows how to write one."""

from workbench._errors import require_choice, require_int, require_number, require_type
from workbench.patterns._ranking import kept_count, top
from workbench.patterns._stack import from_rows, from_tiles, rows, tiles
from workbench.sparsity.engine.timeline import Timeline, require_duration
from workbench.sparsity.interface.answers import Backward, Reweighted, Traits
from workbench.sparsity.interface.layer_view import LayerView
from workbench.sparsity.interface.layers import Layers
from workbench.sparsity.interface.method import Method, replayable
from workbench.sparsity.interface.score import Score, demoted
from workbench.sparsity.methods import BY_NAME as _BY_NAME
from workbench.sparsity.methods.fixed import GMP, Magnitude, Static
from workbench.sparsity.methods.ste import SRSTE, STE

# Each method's file imports, from this module, names that stand above it.
# isort: split
from workbench.sparsity.methods.adaptive import AST
from workbench.sparsity.methods.alps import ALPS
from workbench.sparsity.methods.at_initialisation import SNIP, GraSP, SynFlow
from workbench.sparsity.methods.bi_mask import BiMask
from workbench.sparsity.methods.cht import CHT
from workbench.sparsity.methods.decaying import Decaying
from workbench.sparsity.methods.dense import Dense
from workbench.sparsity.methods.dynamic import SET, RigL, SRigL
from workbench.sparsity.methods.granet import GraNet
from workbench.sparsity.methods.maskllm import MaskLLM
from workbench.sparsity.methods.mest import MEST
from workbench.sparsity.methods.movement import Movement
from workbench.sparsity.methods.proxsparse import ProxSparse
from workbench.sparsity.methods.retraining import ACDC, ASP, IMP
from workbench.sparsity.methods.ria import RIA
from workbench.sparsity.methods.s_ste import SSTE
from workbench.sparsity.methods.slope import SLoPe
from workbench.sparsity.methods.soft_threshold import STR
from workbench.sparsity.methods.sparsegpt import SparseGPT
from workbench.sparsity.methods.step import STEP
from workbench.sparsity.methods.top_kast import TopKAST
from workbench.sparsity.methods.wanda import Wanda

_BUILT_IN: list[type[Method]] = [
    *(Dense, Magnitude, Static, ASP),
    *(STE, SRSTE, SSTE, STEP, Decaying, BiMask, SLoPe, AST),
    *(GMP, ACDC, IMP, GraNet, Movement, STR),
    *(SET, RigL, SRigL, MEST, CHT, TopKAST),
    *(SNIP, GraSP, SynFlow),
    *(Wanda, RIA, SparseGPT, ALPS, MaskLLM, ProxSparse),
]
_BY_NAME.update((cls.name, cls) for cls in _BUILT_IN)

__all__ = [
    "ACDC",
    "ALPS",
    "ASP",
    "AST",
    "CHT",
    "GMP",
    "IMP",
    "MEST",
    "RIA",
    "SET",
    "SNIP",
    "SRSTE",
    "SSTE",
    "STE",
    "STEP",
    "STR",
    "Backward",
    "BiMask",
    "Decaying",
    "Dense",
    "GraNet",
    "GraSP",
    "LayerView",
    "Layers",
    "Magnitude",
    "MaskLLM",
    "Method",
    "Movement",
    "ProxSparse",
    "Reweighted",
    "RigL",
    "SLoPe",
    "SRigL",
    "Score",
    "SparseGPT",
    "Static",
    "SynFlow",
    "Timeline",
    "TopKAST",
    "Traits",
    "Wanda",
    "demoted",
    "from_rows",
    "from_tiles",
    "kept_count",
    "replayable",
    "require_choice",
    "require_duration",
    "require_int",
    "require_number",
    "require_type",
    "rows",
    "tiles",
    "top",
]
