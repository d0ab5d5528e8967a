"""timm needs torchvision, which the tests do without. This shows only what timm is asked."""

import types

from workbench.models import MLP


def stand_in():
    def create_model(source, **options):
        module.calls.append((source, options))
        return MLP(28 * 28 * options["in_chans"], options["num_classes"], hidden=[8])

    module = types.SimpleNamespace(create_model=create_model, calls=[])
    return module
