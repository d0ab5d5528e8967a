"""The baseline, which prunes nothing."""

from dataclasses import dataclass

from workbench.methods import Method, Traits


@dataclass(frozen=True)
class Dense(Method):
    """Trains dense. Its mask statistics are of the masks that its weights would get.

    Example:
        >>> wb.sparsify(nn.Linear(8, 8), method=wb.methods.Dense()).report()["weight"].pattern
        'dense'
    """

    name = "dense"

    def traits(self) -> Traits:
        return Traits(prunes=False)
