"""A weight is packed once for all the micro-batches of a step, and is never stale."""

import copy

import pytest
import torch
from torch import nn

import workbench as wb
from tests.nn.convolutions import as_integers
from tests.oracles import integers
from workbench import backends
from workbench.backends.cuda import reuse

F16 = torch.float16
LAYERS = {
    "2:4t": (lambda: nn.Linear(24, 16), (9, 24), "2:4t", False),
    "2:4": (lambda: nn.Linear(24, 16), (9, 24), "2:4", False),
    "mvue": (lambda: nn.Linear(24, 16), (9, 24), "2:4t", True),
    "convolution": (lambda: nn.Conv1d(8, 8, 3), (2, 8, 5), "2:4t", False),
}


class Trial:
    """An fp32 layer under autocast, whose every pass is compared with a stock one's."""

    def __init__(self, site, monkeypatch, kind="2:4t", compiled=False):
        make, self.shape, pattern, mvue = LAYERS[kind]
        self.site, self.layer = site, as_integers(make(), most=1).to(site.gpu.device)
        self.stock = copy.deepcopy(self.layer).cpu()
        self.optimizer = torch.optim.SGD(self.layer.parameters(), lr=0)
        method = wb.methods.STE(mvue=mvue)
        parts = self.layer, self.optimizer, method, pattern
        self.block = wb.sparsify(*parts, backend=site.backend).accumulating
        self.optimizer.step()
        torch.compiler.reset()
        options = {"fullgraph": True, "backend": "aot_eager"}
        self.forward = torch.compile(self.layer, **options) if compiled else self.layer
        self.packs = 0
        self.passes()  # in which the tuner packs weights of its own
        if site.backend == "cutlass":
            owner, name = backends.resolve("cutlass", site.gpu.device).kernels, "pack"
        else:
            owner, name = torch, "_cslt_compress"
        real = getattr(owner, name)

        def pack(matrix, *rest):
            self.packs += not (mvue and matrix.shape == (16, 16))  # which is the estimate
            return real(matrix, *rest)

        monkeypatch.setattr(owner, name, pack)

    def start(self):
        """A forward pass. Calling the result does the backward pass."""
        x = integers(*self.shape, most=1).requires_grad_()
        self.stock.load_state_dict(dict(self.layer.named_parameters()))
        (own,), wanted = self.site.put(x), self.stock(x)
        with self.site.autocast(F16):
            y = self.forward(own)
        assert torch.equal(y.cpu().float(), wanted)

        def finish():
            dy = integers(*y.shape, most=1)
            y.backward(dy.to(y))
            assert torch.equal(own.grad.cpu(), torch.autograd.grad(wanted, x, dy)[0])

        return finish

    def passes(self, count=1):
        """How many packings they took."""
        before = self.packs
        for _ in range(count):
            self.start()()
        return self.packs - before


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_step_packs_once_however_many_passes_it_has(site, monkeypatch, kind, compiled):
    trial = Trial(site, monkeypatch, kind, compiled)
    in_one_launch = kind == "2:4" or (kind, site.backend) == ("2:4t", "cutlass")
    for _ in range(2):
        with trial.block():
            assert trial.passes(3) == (1 if in_one_launch else 2)
        trial.layer.weight.data.neg_()
        trial.optimizer.step()


@pytest.mark.parametrize("kind", LAYERS)
def test_one_block_may_hold_the_whole_loop(site, monkeypatch, kind):
    trial, audits, bits = Trial(site, monkeypatch, kind), [], reuse._bits
    monkeypatch.setattr(reuse, "_bits", lambda weight: audits.append(1) or bits(weight))
    with trial.block():
        once = trial.passes(3)
        for _ in range(2):
            audits.clear()
            trial.layer.weight.data.neg_()  # as a fused optimizer does, with no new version
            torch.optim.SGD([nn.Parameter(torch.ones(1))]).step()
            assert trial.passes(3) == once and not audits


@pytest.mark.parametrize("kind", LAYERS)
def test_outside_a_block_a_write_through_data_is_seen(site, monkeypatch, kind):
    trial = Trial(site, monkeypatch, kind)
    with trial.block():
        each = trial.passes()
    trial.layer.weight.data.neg_()
    assert trial.passes() == each
    trial.layer.weight.data.neg_()
    assert trial.passes() == each


WRITES = {
    "in place": lambda weight: weight.detach().neg_(),
    "outside the mask": lambda weight: weight.detach().fill_(1),
    "new memory": lambda weight: setattr(weight, "data", -weight.data),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", ["2:4t", "mvue"])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_that_torch_counts_is_seen_inside(site, monkeypatch, write, kind, compiled):
    trial = Trial(site, monkeypatch, kind, compiled)
    with trial.block():
        trial.passes(2)
    with trial.block():
        trial.passes()
        WRITES[write](trial.layer.weight)
        trial.passes()


@pytest.mark.parametrize("kind", LAYERS)
def test_a_model_that_writes_through_data_as_it_runs_is_found_out(site, monkeypatch, kind):
    trial = Trial(site, monkeypatch, kind)
    with pytest.warns(wb.WorkbenchWarning, match="written through .data") as said:
        for _ in range(2):
            with trial.block():
                for _ in range(3):
                    trial.layer.weight.data.neg_()
                    assert trial.passes() > 0
    assert len(said) == 1


def test_only_the_first_block_waits_for_the_gpu(site, monkeypatch):
    trial, audits, bits = Trial(site, monkeypatch), [], reuse._bits
    monkeypatch.setattr(reuse, "_bits", lambda weight: audits.append(1) or bits(weight))
    for first in (True, False):
        audits.clear()
        with trial.block():
            trial.passes(2)
        assert bool(audits) == first


@pytest.mark.parametrize("compiled", [False, True])
def test_a_backward_pass_after_the_block(site, monkeypatch, compiled):
    trial = Trial(site, monkeypatch, compiled=compiled)
    with trial.block():
        finish = trial.start()
    finish()


def test_a_capture_holds_its_own_packing(site, monkeypatch):
    trial = Trial(site, monkeypatch)
    with trial.block():
        each = trial.passes()
        monkeypatch.setattr(site.gpu, "capturing", lambda: True)
        assert trial.passes(2) == 2 * each


def test_blocks_nest_and_an_error_leaves_nothing_behind(site, monkeypatch):
    trial = Trial(site, monkeypatch)
    with pytest.raises(KeyError), trial.block():
        with trial.block():
            each = trial.passes()
        assert trial.passes() == 0
        raise KeyError
    assert trial.passes() == each
