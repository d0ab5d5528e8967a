"""The methods. A new one subclasses Method, and joins `BY_NAME`."""

from collections.abc import Callable
from typing import Any

from workbench._errors import require_choice, require_type
from workbench.sparsity.interface.method import FromFunction, Method
from workbench.sparsity.methods.at_initialisation import SNIP, GraSP, SynFlow
from workbench.sparsity.methods.bi_mask import BiMask
from workbench.sparsity.methods.decaying import Decaying
from workbench.sparsity.methods.dense import Dense
from workbench.sparsity.methods.dynamic import SET, RigL, SRigL
from workbench.sparsity.methods.fixed import GMP, Magnitude, Static
from workbench.sparsity.methods.maskllm import MaskLLM
from workbench.sparsity.methods.retraining import ACDC, ASP, IMP
from workbench.sparsity.methods.s_ste import SSTE
from workbench.sparsity.methods.slope import SLoPe
from workbench.sparsity.methods.sparsegpt import SparseGPT
from workbench.sparsity.methods.ste import SRSTE, STE
from workbench.sparsity.methods.step import STEP
from workbench.sparsity.methods.wanda import Wanda

BY_NAME: dict[str, type[Method]] = {
    cls.name: cls
    for cls in (
        *(Dense, Magnitude, Static, ASP),
        *(STE, SRSTE, SSTE, STEP, Decaying, BiMask, SLoPe),
        *(GMP, ACDC, IMP),
        *(SET, RigL, SRigL),
        *(SNIP, GraSP, SynFlow),
        *(Wanda, SparseGPT, MaskLLM),
    )
}
Spelling = str | Method | Callable[..., Any]


def make_method(method: Spelling) -> Method:
    if isinstance(method, str):
        require_choice("method", method, BY_NAME)
        return BY_NAME[method]()
    if callable(method) and not isinstance(method, type | Method):
        return FromFunction(method)
    require_type("method", method, Method, "a name, or an object such as wb.methods.SRSTE()")
    assert isinstance(method, Method)
    return method
