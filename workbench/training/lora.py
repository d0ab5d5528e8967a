"""The `lora` group: peft's adapters on the layers that the run has pruned.

They are added after `wb.sparsify`, so masks and reports keep the stock model's names. A checkpoint
holds the frozen model under those names too, and the adapters apart.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor, nn

from workbench._errors import InputError, refusing_without_extra, require_int, require_number
from workbench.nn.modules import adapters, reclass
from workbench.sparsity.selection import candidates, registry
from workbench.sparsity.sparsifier import Sparsifier

_NAME = "default"


@dataclass(frozen=True)
class LoraSettings:
    rank: int = 8
    alpha: float = 16
    dropout: float = 0.0
    layers: Any = None

    def __post_init__(self) -> None:
        require_int("rank", self.rank, most=2**16)
        require_number("alpha", self.alpha, least=1e-12)
        require_number("dropout", self.dropout, 0, 1)


def add_adapters(model: nn.Module, sparsifier: Sparsifier, settings: LoraSettings) -> list[Tensor]:
    """Freezes the model, and returns the parameters that train."""
    with refusing_without_extra("lora", "the lora group"):
        import peft
    globs = candidates.listed_globs("layers", settings.layers)
    candidates.require_matches(globs, sparsifier._candidates)
    chosen = [
        own
        for own in sparsifier._candidates
        if (any(map(own.matches, globs)) if globs else not own.skipped) and _takes_adapter(own)
    ]
    if not chosen:
        raise InputError("none of these layers is an untied Linear or an ungrouped convolution.")
    uses = [own.uses[0] for own in chosen]
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=cast(int, settings.alpha),  # it takes any number
        lora_dropout=settings.dropout,
        target_modules="|".join(re.escape(use.module_name) for use in uses),
        fan_in_fan_out=any(map(_is_transposed, (use.module for use in uses))),
    )
    peft.inject_adapter_in_model(config, model)
    trained = [own for own in model.parameters() if own.requires_grad]
    for own in trained:  # small updates would be rounded away
        own.data = own.data.float() if own.element_size() < 4 else own.data
    return list(trained)


def _takes_adapter(candidate: candidates.Candidate) -> bool:
    use, *others = candidate.uses
    kinds = nn.Linear, *reclass.CONVOLUTIONS
    plain = isinstance(use.module, kinds) or _is_transposed(use.module)
    own_call = use.host[0] is use.module and bool(use.module_name)
    return plain and own_call and not others and getattr(use.module, "groups", 1) == 1


def _is_transposed(module: nn.Module) -> bool:
    return registry.layouts(module).get("weight") is Tensor.t


def split_state(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, dict[str, Any]]]:
    """The frozen model's `state_dict`, and each adapter by the name of its weight."""
    own = {
        f"{name}.weight": {
            "a": module.lora_A[_NAME].weight.detach(),
            "b": module.lora_B[_NAME].weight.detach(),
            "scale": module.scaling[_NAME],
            "transposed": _is_transposed(module.base_layer),
        }
        for name, module in adapters.adapters_in(model).items()
    }
    state = model.state_dict()
    return {adapters.plain_name(k): t for k, t in state.items() if ".lora_" not in k}, own


def load_adapters(model: nn.Module, saved: Mapping[str, Mapping[str, Any]]) -> None:
    for name, module in adapters.adapters_in(model).items():
        module.lora_A[_NAME].load_state_dict({"weight": saved[f"{name}.weight"]["a"]})
        module.lora_B[_NAME].load_state_dict({"weight": saved[f"{name}.weight"]["b"]})
