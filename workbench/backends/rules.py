"""What a product does to its weight first. Strings, since they pass through torch's operators."""

from workbench.patterns import NM, VNM, Block, Pattern

# Nothing: the weight is expected to hold this pattern already.
HELD, HELD_BOTH_WAYS = "2:4", "2:4t"
# Prunes it to 2:4t, ranking by magnitude or by signed value.
BY_MAGNITUDE, BY_SIGN = PRUNING = "largest_abs_values_greedy", "largest_values_greedy"

# Nothing either: the weight's zeros are expected to fill square tiles, of this side.
SIDES = 32, 64, 128
BLOCKS = {f"block:{side}x{side}": side for side in SIDES}

PRUNED_TO = NM(2, 4, transposable=True)


def of(pattern: Pattern) -> str | None:
    """The rule under which a GPU can skip this pattern's zeros, if there is one."""
    if isinstance(pattern, Block) and min(pattern.rows, pattern.columns) >= min(SIDES):
        # Where no tile divides the block, the smallest wastes least at its edges.
        fitting = [side for side in SIDES if pattern.rows % side == pattern.columns % side == 0]
        side = max(fitting, default=min(SIDES))
        return f"block:{side}x{side}"
    return held(pattern)


def held(pattern: Pattern) -> str | None:
    """The rule for weights under `pattern`, if all of them are 2:4 too."""
    if isinstance(pattern, VNM):
        pattern = NM(pattern.n, pattern.m)
    if isinstance(pattern, NM) and (
        pattern.n == 1 < pattern.m or (pattern.n, pattern.m % 4) == (2, 0)
    ):
        return HELD_BOTH_WAYS if pattern.transposable else HELD
    return None
