"""The demo reads a text the same, however it was saved."""

import codecs
import gzip
import unicodedata

import numpy as np
import pytest
import torch

from fusedstep.cli.demo import text
from fusedstep.cli.demo.corpus import ROW, SHORTEST, Corpus

WESTERN = "The café’s “naïve” menu costs 5 €.\n\tIt has two lines.\n" * 20
CHINESE = "天地玄黄，宇宙洪荒。日月盈昃，辰宿列张。\n" * 20


def read(tmp_path, data):
    path = tmp_path / "text.txt"
    path.write_bytes(data)
    return text.read(path)[0]


@pytest.mark.parametrize("content", [WESTERN, CHINESE], ids=["western", "chinese"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "bom"])
def test_unicode_with_any_line_end(tmp_path, content, encoding, mark):
    for line_end in ("\n", "\r\n", "\r", "\r\r\n"):
        assert read(tmp_path, (mark + content.replace("\n", line_end)).encode(encoding)) == content


def test_windows_1252(tmp_path):
    assert read(tmp_path, WESTERN.encode("cp1252")) == WESTERN


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("Il était une fois, à Noël, un garçon très âgé qui mangeait des œufs où ça lui plaît.\n", "cp1252"),
        ("It’s ‘a’, ‘b’ or ‘c’ — that’s all…\n", "cp1252"),
        ("Утром шёл дождь, и мы остались дома. Вечером небо очистилось, и стало холодно.\n", "cp1251"),
        ("\x1b[1m x = {}$%^& # coding: latin-1 é\n", "utf-8"),
        ("A smile 🙂 in each line of plain English text.\n", "utf-16-le"),
    ],
    ids=["french", "quotes", "russian", "code", "emoji"],
)
def test_other_texts(tmp_path, content, encoding):
    assert read(tmp_path, (content * 40).encode(encoding)).count(content) == 40


def test_a_file_that_was_cut_inside_a_character(tmp_path):
    assert read(tmp_path, ("un café très fort, " * 50 + "é").encode()[:-1]).startswith("un café très")


def test_decomposed_accents(tmp_path):
    assert read(tmp_path, unicodedata.normalize("NFD", WESTERN).encode()) == WESTERN


def test_joined_files(tmp_path):
    assert read(tmp_path, (codecs.BOM_UTF8 + WESTERN.encode()) * 2) == WESTERN * 2


def test_a_few_stray_bytes_do_not_change_the_encoding(tmp_path):
    assert read(tmp_path, WESTERN.encode() + b"\xff \0 \0 \0").startswith(WESTERN)


def test_a_huge_file_is_cut_and_the_note_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "LIMIT", 2**20)
    (tmp_path / "huge").write_bytes(b"a" * (2**20 - 1) + "é and more".encode())
    content, note = text.read(tmp_path / "huge")
    assert (content[:-1], note) == ("a" * (2**20 - 1), "the first 1 MiB, UTF-8")


def test_zeros_are_refused_without_a_search_for_an_encoding(tmp_path, monkeypatch):
    monkeypatch.setattr("charset_normalizer.from_bytes", lambda *_, **__: pytest.fail("it takes 0.2 s a MiB"))
    (tmp_path / "text").write_bytes(WESTERN.encode() + bytes(2**20))
    with pytest.raises(ValueError, match="full of zero bytes"):
        text.read(tmp_path / "text")


@pytest.mark.parametrize(
    "data",
    [
        *(np.random.default_rng(seed).bytes(5000) for seed in range(3)),
        np.arange(2000, dtype=np.float32).tobytes(),
        bytes(5000),
        gzip.compress(WESTERN.encode(), mtime=0),
        b"%PDF-1.7\n" + WESTERN.encode(),
    ],
    ids=["random0", "random1", "random2", "floats", "zeros", "gzip", "pdf"],
)
def test_what_is_not_text_is_refused(tmp_path, data):
    with pytest.raises(ValueError, match="is not a text file"):
        read(tmp_path, data)


def test_no_batch_has_held_out_text():
    corpus = Corpus("a" * (SHORTEST - ROW) + "b" * ROW, "the shortest text")
    assert corpus.held_out.tolist() == [[ord("b")] * ROW]
    assert torch.all(corpus.batch(0, 0, rows=10_000) == ord("a"))
