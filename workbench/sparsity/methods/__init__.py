"""The methods, one file each. A new one subclasses Method and joins `BY_NAME`."""

from workbench._errors import require_choice, require_type
from workbench.sparsity.methods.dense import Dense
from workbench.sparsity.methods.magnitude import Magnitude
from workbench.sparsity.methods.method import Method
from workbench.sparsity.methods.ste import SRSTE, STE

BY_NAME: dict[str, type[Method]] = {cls.name: cls for cls in (Dense, Magnitude, STE, SRSTE)}


def make_method(method: str | Method) -> Method:
    if isinstance(method, str):
        require_choice("method", method, BY_NAME)
        return BY_NAME[method]()
    require_type("method", method, Method, "a name, or an object such as wb.methods.SRSTE()")
    return method
