import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tenfold.utils.files import append_jsonl, format_jsonl, read_jsonl, write_atomically, write_directory_atomically


@given(st.lists(st.dictionaries(st.text(), st.text('a\n\r\u2028\x85é😀"\\')), max_size=3))
def test_read_jsonl_ignores_partial_last_line(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "rows.jsonl"
    path.write_bytes(format_jsonl(rows).encode() + '{"torn": "é'.encode()[:-1])
    assert list(read_jsonl(path)) == rows


def test_append_jsonl_replaces_unpaired_surrogates(tmp_path):
    path = tmp_path / "rows.jsonl"
    assert list(read_jsonl(path)) == []
    append_jsonl(path, [{"text": "é"}])
    append_jsonl(path, [{"text": "half \ud83d"}])
    assert list(read_jsonl(path)) == [{"text": "é"}, {"text": "half ?"}]


def test_failed_write_keeps_previous_file(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("no space left")

    write_atomically(tmp_path / "file", "old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="no space"):
        write_atomically(tmp_path / "file", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_directory_is_replaced_atomically(tmp_path):
    final = tmp_path / "final"
    for name in ("first", "second"):
        with write_directory_atomically(final) as directory:
            (directory / name).touch()
            assert not (final / name).exists()
    with pytest.raises(KeyboardInterrupt), write_directory_atomically(final) as directory:
        (directory / "third").touch()
        raise KeyboardInterrupt
    assert sorted(tmp_path.rglob("*")) == [final, final / "second"]
