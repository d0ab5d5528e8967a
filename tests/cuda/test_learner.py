"""The trainer's step on a GPU back end. It needs neither Hydra nor W&B."""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import workbench as wb
from workbench import backends
from workbench.models import GPT
from workbench.training.config.trainer_settings import TrainerSettings
from workbench.training.runtime.hardware import GpuHardware
from workbench.training.tasks import NextToken
from workbench.training.trainer import Trainer


class NoReading(TorchDispatchMode):
    """Refuses each operator whose result the host would have to wait for."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        if func is torch.ops.aten.index.Tensor:  # its tag is for a mask, whose trues are counted
            waits = any(own is not None and own.dtype.itemsize == 1 for own in args[1])
        if waits:
            raise RuntimeError(f"{func} is a synchronizing operation")
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def no_waiting(site, monkeypatch):
    if site.gpu.device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return

    def refuse(*_):
        raise RuntimeError("reading a tensor is a synchronizing operation")

    # A dispatch mode does not reach inside our operators, and these do not reach inside torch's.
    with monkeypatch.context() as patch, NoReading():
        for name in ("__bool__", "__float__", "__int__", "item", "tolist", "cpu", "numpy"):
            patch.setattr(torch.Tensor, name, refuse)
        patch.setattr(site.gpu, "wait", refuse)
        yield


def clipped(accumulate=1, **keys):
    return TrainerSettings(steps=0, batch_size=32, accumulate=accumulate, clip_norm=1.0, **keys)


def trainer_on(site, precision, method="sr_ste", backend=None, accumulate=1):
    torch.manual_seed(0)
    model = GPT(16, context=8, width=32, depth=1).to(site.gpu.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
    sparsifier = wb.sparsify(
        model, optimizer, method, "2:4t", exclude="head", backend=backend or site.backend
    )
    sparsifier._count_skipped_steps()
    hardware = GpuHardware(site.gpu, precision)
    return Trainer(model, optimizer, NextToken(), hardware, clipped(accumulate)), sparsifier


def counting(trainer, steps):
    text = (torch.arange(9) + torch.arange(16)[:, None]) % 16
    return trainer.hardware.feed([(text[:, :-1], text[:, 1:])] * steps)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_it_learns_as_the_masked_back_end_does(site, precision):
    losses = {}
    for backend in (site.backend, "masked"):
        trainer, _ = trainer_on(site, precision, backend=backend)
        losses[backend] = []
        for batch in counting(trainer, 15):
            losses[backend].append(float(trainer.train_step(batch)["loss"]))
    assert losses[site.backend] == pytest.approx(losses["masked"], rel=0.05)
    assert losses[site.backend][-1] < losses[site.backend][0] / 3
    assert len(site.products) == 15 * 4 * 2


@pytest.mark.parametrize("method", ["magnitude", "sr_ste"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_only_the_first_step_waits(site, monkeypatch, precision, method):
    trainer, _ = trainer_on(site, precision, method)
    batches = counting(trainer, 4)
    with pytest.raises(RuntimeError, match="synchronizing"), no_waiting(site, monkeypatch):
        trainer.train_step(next(batches))
    trainer.train_step(next(batches))
    before = len(site.products)
    with no_waiting(site, monkeypatch):
        for batch in batches:
            trainer.train_step(batch)
    assert len(site.products) - before == 2 * 4 * 2


def test_the_passes_of_a_step_share_each_packed_weight(site, monkeypatch):
    owner, name = torch, "_cslt_compress"
    if site.backend == "cutlass":
        owner, name = backends.resolve("cutlass", site.gpu.device).kernels, "pack"
    real, packs = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *given: packs.append(1) or real(*given))
    counts = []
    for accumulate in (1, 4):
        trainer, _ = trainer_on(site, "bf16", accumulate=accumulate)
        for batch in counting(trainer, 2):
            packs.clear()
            trainer.train_step(batch)
        counts.append(len(packs))
    assert counts[0] == counts[1] > 0


def test_a_step_that_overflows_changes_no_weight_and_no_mask(site):
    trainer, sparsifier = trainer_on(site, "fp16")
    first, second = counting(trainer, 2)
    trainer.train_step(first)
    before = sparsifier.latent(), sparsifier.masks()
    trainer.scaler.update(2.0**60)
    trainer.train_step(second)
    torch.testing.assert_close((sparsifier.latent(), sparsifier.masks()), before, rtol=0, atol=0)
    assert trainer.scaler.get_scale() == 2.0**59
