import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import workbench as wb
from tests.packing.hugging_face import from_pretrained, tiny

pytestmark = pytest.mark.frameworks
BATCHES = list(torch.arange(192).mul(7).remainder(61).view(3, 4, 16))


def offloaded(how):
    import accelerate
    from transformers import AutoModelForCausalLM

    if how == "cpu":
        return accelerate.cpu_offload(from_pretrained("source"), torch.device("cpu"))
    if how == "disk":
        return accelerate.disk_offload(from_pretrained("source"), "offload", torch.device("cpu"))
    places = dict.fromkeys(["model.norm", "model.rotary_emb", "model.layers.1"], "cpu")
    places |= dict.fromkeys(
        ["model.embed_tokens", "lm_head", "model.layers.0", "model.layers.2"], "disk"
    )
    return AutoModelForCausalLM.from_pretrained(
        "source", device_map=places, offload_folder="offload"
    )


@pytest.mark.parametrize("how", ["cpu", "disk", "device_map"])
@pytest.mark.parametrize("method", ["magnitude", "wanda", "ria", "sparsegpt"])
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_it_is_pruned_as_a_resident_model_is(kind, method, how):
    tiny(kind, num_hidden_layers=3, tie_word_embeddings=True).save_pretrained("source")
    files = {path: path.read_bytes() for path in Path("source").iterdir()}
    resident, model = from_pretrained("source"), offloaded(how)
    theirs, ours = (
        wb.sparsify(own, None, method, calibration=BATCHES) for own in (resident, model)
    )
    assert any(own.is_meta for own in model.parameters())
    assert ours.report()["model.embed_tokens.weight"].skipped.startswith("tied")
    torch.testing.assert_close(ours.latent(), theirs.latent(), rtol=0, atol=0)
    assert ours.stats()["mask/sparsity"] == theirs.stats()["mask/sparsity"] >= 0.5
    expected = theirs.finalize()(BATCHES[0]).logits
    assert torch.equal(ours.finalize()(BATCHES[0]).logits, expected)
    if how == "device_map":
        model.save_pretrained("pruned")
        assert torch.equal(from_pretrained("pruned")(BATCHES[0]).logits, expected)
    assert files == {path: path.read_bytes() for path in Path("source").iterdir()}


def test_what_needs_gradients_is_refused():
    import accelerate

    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    dense, x = copy.deepcopy(model), torch.randn(4, 8)
    accelerate.cpu_offload(model, torch.device("cpu"))
    with pytest.raises(wb.InputError, match="0.weight is offloaded"):
        wb.sparsify(model, torch.optim.SGD(model.parameters()))
    with pytest.raises(wb.InputError, match="needs gradients"):
        wb.sparsify(model, None, "snip", calibration=[x], loss_fn=lambda own, x: own(x).sum())
    assert torch.equal(model(x), dense(x))
