import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

import workbench as wb
from tests.data.own_files import QUICK, TEXT, write_language_model
from tests.packing.hugging_face import from_pretrained
from workbench.data import HuggingFaceText

pytestmark = pytest.mark.frameworks
ROWS = TEXT.split("\n")
SPLITS = {"train": ROWS * 20, "validation": ROWS[:20], "test": ROWS[20:]}


@pytest.fixture(autouse=True)
def saved(monkeypatch, tmp_path):
    import datasets

    monkeypatch.setenv("WORKBENCH_CACHE", "cache")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    sets = {
        k: datasets.Dataset.from_dict({"text": v, "n": range(len(v))}) for k, v in SPLITS.items()
    }
    datasets.DatasetDict(sets).save_to_disk("saved")
    Path("files").mkdir()
    for name, rows in SPLITS.items():
        Path(f"files/{name}.jsonl").write_text("\n".join(json.dumps({"text": own}) for own in rows))


def text_of(data, split):
    return bytes(torch.cat([x for x, _ in data.batches(split, 7)]).flatten().tolist())


@pytest.mark.parametrize("name", ["saved", "./files"])
def test_the_splits_are_the_data_sets_own(name):
    data = HuggingFaceText(name, context=1, eval_windows=None)
    whole = {name: "\n\n".join(rows).encode() for name, rows in SPLITS.items()}
    assert bytes(data._text["train"][np.arange(len(whole["train"]))]) == whole["train"]
    assert text_of(data, "eval") == whole["validation"][:-1]
    assert text_of(data, "test") == whole["test"][:-1]


def test_a_lacking_split_is_held_out_and_a_split_may_be_a_slice():
    whole = "\n\n".join(SPLITS["train"]).encode()
    data = HuggingFaceText("files/train.jsonl", context=1, eval_windows=None, held_out=0.1)
    assert text_of(data, "test") == whole[-round(len(whole) / 10) : -1]
    data = HuggingFaceText(
        "saved", validation="test[:3]", test="test[3:]", context=1, eval_windows=None
    )
    assert text_of(data, "eval") == "\n\n".join(SPLITS["test"][:3]).encode()[:-1]


def test_a_file_as_windows_saves_it_reads_alike_or_is_refused():
    text = Path("files/train.jsonl").read_text()
    Path("marked.jsonl").write_text(text, "utf-8-sig", newline="\r\n")
    Path("wide.jsonl").write_text(text, "utf-16")
    clean, marked = (HuggingFaceText(own) for own in ("files/train.jsonl", "marked.jsonl"))
    assert text_of(marked, "test") == text_of(clean, "test")
    with pytest.raises(wb.InputError, match="cannot read .*wide.jsonl: .* in UTF-8"):
        HuggingFaceText("wide.jsonl")


def test_perplexity_by_the_protocol_of_the_papers():
    from transformers import AutoTokenizer

    folder = write_language_model("lm", initializer_range=0.2)
    AutoTokenizer.from_pretrained(folder, add_bos_token=True).save_pretrained(folder)
    words = "+exp=gpt2_2to4 model.name=./lm data=huggingface data.name=saved data.context=16"
    run = wb.train(*words.split(), "data.protocol=sparsegpt", "method=wanda", *QUICK)
    tokens = AutoTokenizer.from_pretrained(folder)(
        "\n\n".join(SPLITS["test"]), return_tensors="pt"
    ).input_ids[0]
    assert tokens[0] == 0 and len(tokens) > 16 * 20
    model = run.model(into=from_pretrained(folder))
    losses = [model(own[None], labels=own[None]).loss.item() for own in tokens.unfold(0, 16, 16)]
    expected = math.exp(sum(losses) / len(losses))
    assert run.summary["metrics"]["test/perplexity"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"column": "txt"}, "Did you mean 'text'"),
        ({"column": "n"}, "must hold text"),
        ({"test": "tset"}, "Did you mean 'test'"),
        ({"validation": "train[:5%]"}, "must not share rows, as of 'train'"),
        ({"context": 9999}, "the validation split of saved has"),
        ({"protocol": "wanda"}, "Choices: windows, sparsegpt"),
        ({"name": "./none"}, "is not a folder"),
    ],
)
def test_what_is_refused(options, message):
    with pytest.raises(wb.InputError, match=message):
        HuggingFaceText(**{"name": "saved", **options})
