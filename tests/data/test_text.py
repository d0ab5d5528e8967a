import tracemalloc
from pathlib import Path

import pytest
import torch

from tests.data.own_files import TEXT, write_language_model, write_text
from workbench import InputError, WorkbenchWarning
from workbench.data import TextFiles, _text_file, _tokens

pytestmark = pytest.mark.usefixtures("cache")


def tokens(source, split):
    """With a context of 1, the windows cover the split."""
    x, y = next(source.batches(split, 10**6))
    return [*x[:, 0].tolist(), int(y[-1])]


def whole(root, **options):
    other = {name: write_text(f"{name}.txt", f"{name} 1 2") for name in ("root", "test")}
    return tokens(
        TextFiles(validation=root, context=1, eval_windows=None, **other, **options), "eval"
    )


def test_validation_and_test_are_the_end_of_the_text():
    path = write_text("a.txt", "".join(map(chr, range(20, 120))))
    source = TextFiles(path, context=1, held_out=0.1)
    assert tokens(source, "eval") == list(range(100, 110))
    assert tokens(source, "test") == list(range(110, 120))
    x, y = source.training_batch(0, 2000, 0)
    assert x.unique().tolist() == list(range(20, 99)) and torch.equal(y, x + 1)


def test_files_for_validation_and_test_are_not_trained_on():
    for name in ("a.txt", "deep/b.TXT", "v.txt", "t.txt", ".a.txt", "notes.pdf", "__MACOSX/c.txt"):
        write_text(f"corpus/{name}", Path(name).name[0] * 9)
    source = TextFiles("corpus", "corpus/v.txt", ["corpus/t.txt"], context=1)
    assert bytes(source.training_batch(0, 200, 0)[0].unique().tolist()) == b"ab"
    assert [bytes(tokens(source, split)) for split in ("eval", "test")] == [b"v" * 9, b"t" * 9]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_byte_order_mark_and_any_line_ending_give_the_same_tokens(encoding, newline, monkeypatch):
    monkeypatch.setattr(_text_file, "_PIECE", 7)
    Path("a.txt").write_bytes(f"\ufeff{TEXT}".replace("\n", newline).encode(encoding))
    assert bytes(whole("a.txt")) == TEXT.encode()


@pytest.mark.parametrize(
    ("encoding", "cause"),
    [("cp1252", "line 3 holds the byte 0xe9"), ("utf-16-le", "line 1 .* 0x00")],
)
def test_an_unmarked_encoding_must_be_named(encoding, cause, cache):
    Path("a.txt").write_bytes("one\ntwo\ncafé".encode(encoding))
    with pytest.raises(InputError, match=f"a.txt is not UTF-8 text: {cause}.*data.encoding"):
        TextFiles("a.txt", context=1)
    assert not list(cache.rglob("*.bin"))
    source = TextFiles("a.txt", context=1, held_out=0.4, encoding=encoding)
    assert bytes(tokens(source, "test")) == "café".encode()


def test_text_is_tokenised_once_and_again_after_an_edit(monkeypatch):
    read, pieces = [], _tokens.pieces
    monkeypatch.setattr(_tokens, "pieces", lambda *given: read.append(given) or pieces(*given))
    for text, reads in (("abcdef", 1), ("abcdef", 1), ("abcdeg", 2)):
        source = TextFiles(write_text("a.txt", text), context=1)
        assert (bytes(tokens(source, "test")), len(read)) == (text[-2:].encode(), reads)


def test_ten_times_the_text_takes_no_more_memory():
    peaks = []
    for repeats in (200, 2000):
        path = write_text("a.txt", TEXT * repeats)
        tracemalloc.start()
        TextFiles(path).training_batch(0, 8, 0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0] < Path(path).stat().st_size / 2


def test_a_tokenizer_gives_in_pieces_what_it_gives_for_the_whole(monkeypatch):
    from transformers import AutoTokenizer

    monkeypatch.setattr(_text_file, "_PIECE", 50)
    tokenizer = AutoTokenizer.from_pretrained(write_language_model("lm"))
    files = [write_text("a.txt"), write_text("b.txt", "the end")]
    assert bytes(whole(files)) == f"{TEXT}the end".encode()  # cached, and not to be reused
    assert whole(files, tokenizer="lm") == tokenizer.encode(f"{TEXT}<|endoftext|>the end")


def test_with_no_file_no_validation_text_is_in_the_training_text(cache):
    source = TextFiles(context=400, eval_windows=8)
    (path,) = cache.glob("*.txt")
    windows = [bytes(row.tolist()) for row in next(source.batches("eval", 8))[0]]
    assert [path.read_bytes().count(window) for window in windows] == [1] * 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"root": "b.txt"}, "root 'b.txt' does not exist"),
        ({"root": "empty"}, "holds no file that ends in .txt"),
        ({"root": 3}, "root must be the path of a file"),
        ({"root": "blank.txt"}, "blank.txt has 0 tokens"),
        ({"context": 900}, "needs 901 beside the 1802 that are held out"),
        ({"validation": "a.txt"}, "must be different files"),
        ({"test": "copy.txt"}, "must not be copies"),
        ({"encoding": "ansii"}, "unknown encoding 'ansii'"),
        ({"tokenizer": "./none"}, "tokenizer ./none is not a folder"),
    ],
)
def test_what_is_refused(options, message):
    Path("empty").mkdir()
    write_text("blank.txt", "")
    write_text("copy.txt")
    with pytest.raises(InputError, match=message):
        TextFiles(**{"root": write_text("a.txt"), **options})


def test_files_that_are_left_out_or_repeated_are_announced(capsys):
    write_text("books/a.txt")
    write_text("books/b.tex")
    TextFiles("books", context=8)
    assert "left out books/b.tex" in capsys.readouterr().err
    with pytest.warns(WorkbenchWarning, match="are the same file"):
        TextFiles(["books", "books/b.tex", "books/a.txt"], context=8)
