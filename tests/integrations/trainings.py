"""One small training in each framework. As a script, it trains and resumes under torchrun."""

import sys
from pathlib import Path

import torch
from torch import nn

from tests.packing.hugging_face import tiny

STEPS, SAVED = 12, 4
METHODS = {
    "gmp": {"pattern": "unstructured", "sparsity": 0.8},
    "rigl": {"pattern": "unstructured", "sparsity": 0.8, "schedule": {"refresh_every": 3}},
    "sr_ste": {"pattern": "2:4"},
}


def options_of(method, **others):
    return {"method": method, "backend": "masked", **METHODS.get(method, {}), **others}


def language_model(lora=False):
    torch.manual_seed(0)
    model = tiny("llama", attention_dropout=0.1).train()
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    return model


def hf_trainer(folder, callbacks, lora=False, **arguments):
    from transformers import Trainer, TrainingArguments

    tokens = torch.randint(64, (48, 8), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": own, "labels": own} for own in tokens]
    arguments = {
        **{"num_train_epochs": 1, "per_device_train_batch_size": 2, "learning_rate": 0.01},
        **{"gradient_accumulation_steps": 2, "save_steps": SAVED, "logging_steps": 2},
        **{"use_cpu": True, "report_to": [], "disable_tqdm": True, **arguments},
    }
    settings = TrainingArguments(folder, **arguments)
    return Trainer(language_model(lora), settings, None, data, data[:4], callbacks=callbacks)


def in_transformers(folder, options, resume=False, **arguments):
    from workbench.integrations.transformers import SparsifyCallback

    callback = SparsifyCallback(**options)
    trainer = hf_trainer(folder, [callback], **arguments)
    trainer.train(resume and f"{folder}/checkpoint-{SAVED}")
    return trainer.model, callback.sparsifier


def in_lightning(folder, options, resume=False, fails_at=None, **arguments):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import CSVLogger

    from workbench.integrations.lightning import SparsifyCallback

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))

        def training_step(self, x):
            if self.global_step == fails_at:
                raise ZeroDivisionError("on purpose")
            self.log("train_loss", loss := (self.layers(x) - x).square().mean())
            return loss

        def validation_step(self, x):
            self.log("val_loss", (self.layers(x) - x).square().mean(), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.03)

    torch.manual_seed(0)
    ranks = arguments.get("devices", 1)
    model, data = Net(), torch.utils.data.DataLoader(torch.randn(32 * ranks, 16), 4)
    callback = SparsifyCallback(**options)
    saving = ModelCheckpoint(folder, "{step}", save_top_k=-1, enable_version_counter=False)
    trainer = lightning.Trainer(
        **{"max_epochs": 3, "accumulate_grad_batches": 2, "gradient_clip_val": 0.1},
        **{"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False},
        logger=CSVLogger(folder, version=0) if not resume else False,
        callbacks=[callback, saving],
        log_every_n_steps=2,
        **arguments,
    )
    trainer.fit(model, data, data, ckpt_path=f"{folder}/step={SAVED}.ckpt" if resume else None)
    return model, callback.sparsifier


def assert_resumes(train, folder, options, **arguments):
    """Returns the Sparsifier of the training that was resumed."""
    model, whole = train(folder, options, **arguments)
    again, resumed = train(folder, options, resume=True, **arguments)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(resumed.masks(), whole.masks(), rtol=0, atol=0)
    return resumed


if __name__ == "__main__":
    train, arguments = {
        "transformers": (in_transformers, {"num_train_epochs": 2, "bf16": True}),
        "lightning": (in_lightning, {"devices": 2, "strategy": "ddp", "precision": "bf16-mixed"}),
    }[sys.argv[1]]
    for method in ("rigl", "sr_ste"):
        options = options_of(method, out=f"run-{method}")
        sparsifier = assert_resumes(train, method, options, **arguments)
        assert torch.distributed.get_world_size() == 2
        torch.save(sparsifier.latent(), Path(f"{method}-{torch.distributed.get_rank()}.pt"))
