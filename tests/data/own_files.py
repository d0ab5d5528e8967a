"""Small files of the kinds that users bring."""

from pathlib import Path

import numpy as np
from PIL import Image

TEXT = "".join(
    f"Line {n}: the café's  sparse weights, 2 of 4.\n" + "\n" * (n % 3) for n in range(40)
)
# Of a run that is over at once.
QUICK = (
    *("trainer.device=cpu", "trainer.compare_dense=false", "trainer.progress=false"),
    *("wandb.mode=disabled", "backend=masked", "trainer.log_every=0", "trainer.eval_every=0"),
    *("trainer.snapshot_every=0", "trainer.checkpoint_every=0"),
)


def write_text(path, text=TEXT):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text.encode())
    return str(path)


def write_images(folder, count=10, first=0):
    """An image's red is 0 for a cat and 255 for a dog, and its green is its number."""
    for label, name in enumerate(("cat", "dog")):
        Path(folder, name).mkdir(parents=True)
        for number in range(first, first + count):
            image = Image.new("RGB", (12, 8), (255 * label, number, 0))
            image.save(Path(folder, name, f"{number}.png"))
    return str(folder)


def write_arrays(path, targets=int):
    x = np.random.default_rng(0).normal(size=(40, 8))
    np.savez(path, x=x, y=(x[:, 0] > 0).astype(targets))
    return f"{path}.npz"


def write_language_model(folder, **options):
    """A tiny GPT-2, with a byte-level BPE tokenizer that has learnt TEXT."""
    from transformers import GPT2Tokenizer

    from tests.packing.hugging_face import gpt2

    untrained = GPT2Tokenizer(vocab={"<|endoftext|>": 0}, merges=[])
    tokenizer = untrained.train_new_from_iterator([TEXT], 300, show_progress=False)
    tokenizer.save_pretrained(folder)
    gpt2(len(tokenizer), 16, **options).save_pretrained(folder)
    return str(folder)
