"Input that could be mistaken for something else is read correctly, or refused with its name."

import bz2
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import fsspec
import pandas as pd
import pytest

from fastai_compactlm.all import CorpusError, build_corpus

ROW = json.dumps({"text": "data"})


def build_bytes(source, **options):
    return build_corpus(source, tok="bytes", n_workers=0, progress=False, **options)


def build_texts(source, **options):
    return [text.text for text in build_bytes(source, **options)]


def write_files(directory, files):
    for name, data in files.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path if len(files) == 1 else directory


def make_tar(text):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo("a.txt")
        member.size = len(text)
        archive.addfile(member, io.BytesIO(text))
    return data.getvalue()


def make_zip(text):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", text)
    return data.getvalue()


@pytest.mark.parametrize("access", ["directory", "glob", "url"])
@pytest.mark.parametrize(
    "files",
    [
        {"a.txt.xz": lzma.compress(b"data"), "b.txt.xz": lzma.compress(b"data"), "README.md": "about"},
        {"1.md": "data", "2.md": "data", "requirements.txt": "numpy"},
        {"a.jsonl": ROW, "b.jsonl": ROW, "LICENSE.txt": "terms", "md5sums.txt": "0f"},
        {"a.json.gz": gzip.compress(ROW.encode()), "b.json": ROW, "readme.txt": "about", "dataset_info.json": "{}"},
        {"a.txt": "data", "b.txt.bz2": bz2.compress(b"data"), "License.txt": "terms"},
        {"neg/1.txt": "data", "pos/license.txt": "data", "README.txt": "about"},
        {"README.md": "data", "1.md": "data", "LICENSE": "terms"},
    ],
    ids=lambda files: " ".join(files),
)
def test_sidecar_files_are_not_documents(tmp_path, files, access):
    source = write_files(tmp_path, files)
    if access == "url":
        fsspec.filesystem("memory").put(str(tmp_path), source := f"memory://{tmp_path.name}", recursive=True)
    assert build_texts(f"{source}/**" if access == "glob" else source) == ["data", "data"]


@pytest.mark.parametrize(
    "unread_files",
    [
        {"1.md": "a chapter", "2.md": "a chapter"},
        {"AA/wiki_00": "an article", "AA/wiki_01": "an article"},
        {"data.tar.gz": gzip.compress(make_tar(b"some text"))},
        {"train.json": f"{ROW}\n" * 1000},
    ],
    ids=lambda files: min(files),
)
def test_text_file_does_not_hide_other_data(tmp_path, unread_files):
    write_files(tmp_path, unread_files | {"ideas.txt": "note"})
    with pytest.raises(CorpusError, match=f"ideas.txt.*{min(unread_files).split('/')[-1]}.*extensions="):
        build_bytes(tmp_path)
    assert build_texts(tmp_path, extensions="txt") == ["note"]


def test_small_text_file_beside_tables_is_refused(tmp_path):
    write_files(tmp_path, {"a.jsonl": f"{ROW}\n" * 100, "todo.txt": "note"})
    with pytest.raises(CorpusError, match="todo.txt.*extensions="):
        build_bytes(tmp_path)
    assert len(build_bytes(tmp_path, extensions=["jsonl", "txt"])) == 101
    assert len(build_bytes(write_files(tmp_path, {"todo.txt": "a story " * 20}).parent)) == 101


def test_images_and_scripts_are_skipped(tmp_path):
    other_files = {"1.jpg": "x" * 99_999, "2.jpg": "x", "Thumbs.db": "x", "plot.py": "x", "_SUCCESS": ""}
    assert build_texts(write_files(tmp_path, other_files | {"a.txt": "data"})) == ["data"]


def test_readme_is_not_read_in_place_of_unsupported_files(tmp_path):
    write_files(tmp_path, {"README.md": "about", "data/book.pdf": "%PDF-1.7"})
    for source in (tmp_path, tmp_path / "*"):
        with pytest.raises(CorpusError, match=r"'\.pdf'|end it with \*\*"):
            build_bytes(source)


@pytest.mark.parametrize(
    "name, data, file_type",
    [
        ("a.txt.gz", gzip.compress(make_tar(b"text\n" * 999)), "tar archive"),
        ("a.txt", make_tar(b"text"), "tar archive"),
        ("a.xlsx", make_zip(b"text"), "spreadsheet"),
        ("a.csv", make_zip(b"text"), "spreadsheet"),
        ("a.txt", "One line\nand another".encode("utf-16-le"), "UTF-16"),
        ("a.txt", "Это одна строка\nи вот ещё".encode("utf-16-be"), "UTF-16"),
        ("a.txt", "Hi".encode("utf-16-le"), "UTF-16"),
        ("a.txt", b"a line\n" * 99_999 + b"\0" * 4096, "line 100000.*NUL"),
        ("a.jsonl", gzip.compress(ROW.encode()), "gzip"),
        ("a.txt", b"%PDF-1.4\n1 0 obj\n", "PDF"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\noid sha256:0f\nsize 9\n", "Git LFS"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_binary_file_error_names_its_type(tmp_path, name, data, file_type):
    path = write_files(tmp_path, {name: data})
    for source in (path, [path]):
        with pytest.raises(CorpusError, match=f"{name}.*{file_type}"):
            build_bytes(source)


@pytest.mark.parametrize(
    "name, data, expected",
    [
        ("a.csv", 'text\none\x1ftwo, three\n"\x1fx"\n', ["one\x1ftwo, three", "\x1fx"]),
        ("a.csv", 'text,label\n"Hello, world",a\n', ["Hello, world"]),
        ("a.txt.gz", gzip.compress(b"one\n") + gzip.compress(b"two\n") + bytes(999), ["one", "two"]),
        ("a.jsonl.xz", lzma.compress(ROW.encode()), ["data"]),
        ("a.txt", "a stray \0 or \0 two\n", ["a stray \0 or \0 two"]),
        ("a.txt", "x" * 999 + "\0" * 40, ["x" * 999 + "\0" * 40]),
    ],
    ids=["unit separator", "quoted", "padded", "xz", "NUL", "padding"],
)
def test_unusual_files_are_read(tmp_path, name, data, expected):
    assert build_texts(write_files(tmp_path, {name: data})) == expected


@pytest.mark.parametrize("name", ["a.txt.xz", "a.txt.gz"])
def test_damaged_compression_is_refused(tmp_path, name):
    complete = (lzma if name.endswith("xz") else gzip).compress(b"a line\n" * 999)
    for data in (complete[:-9], complete[:30] + b"\xff" * 9 + complete[39:]):
        with pytest.raises(CorpusError, match=f"Can't read .*{name}"):
            build_bytes(write_files(tmp_path, {name: data}))


@pytest.mark.parametrize("prefix_count", [5, 30_000])
def test_text_key_that_changes_is_an_error(tmp_path, prefix_count):
    rows = [{"id": "a", "text": "data"}] * prefix_count + [{"id": "b", "content": "data"}] * 5000
    with pytest.raises(CorpusError, match=f"line {prefix_count + 1}: .*'text'.*'content'"):
        build_bytes(write_files(tmp_path, {"a.jsonl": "\n".join(map(json.dumps, rows))}))
    with pytest.raises(CorpusError, match=f"row {prefix_count}: .*'text'.*'content'"):
        build_bytes(row for row in rows)
    with pytest.raises(CorpusError, match="row 0: .*'content'.*'text'"):
        build_bytes(rows[prefix_count - 5 :], text_col="content")


def test_record_without_text_is_still_skipped():
    rows = [{"id": "a", "text": "data"}, {"id": "b"}, {}, {"text": None, "error": "gone"}, {"status": 404}]
    assert build_bytes(rows).skipped.tolist() == [1, 2, 3, 4]


def test_short_tuple_is_an_error():
    with pytest.raises(CorpusError, match="row 1: expected 2 cells"):
        build_bytes([("pos", "good"), ("bad",)], text_col=1)


@pytest.mark.parametrize("write", ["to_parquet", "to_csv"])
def test_column_index_must_match_in_every_file(tmp_path, write):
    frame = pd.DataFrame({"text": ["data"], "url": ["elsewhere"]})
    for number, columns in enumerate([["text", "url"], ["url", "text"]]):
        getattr(frame[columns], write)(tmp_path / f"{number}.{write[3:]}", index=False)
    assert build_texts(tmp_path) == ["data", "data"]
    with pytest.raises(CorpusError, match="another order"):
        build_bytes(tmp_path, text_col=0)


def test_urls_without_extension_are_not_read_as_texts():
    fsspec.filesystem("memory").pipe("/unnamed/wiki_00", b"data")
    with pytest.raises(CorpusError, match="URLs to read, or of texts"):
        build_bytes(["memory://unnamed/wiki_00"])
    assert build_texts(["memory://unnamed/wiki_00"], format="text") == ["data"]


def test_pair_without_a_completion_is_skipped():
    rows = [{"p": "a", "c": "b"}, {"p": "a", "c": None}, {"p": "a"}, {"p": "a", "c": " \n"}, {"p": "", "c": "b"}]
    assert build_bytes(rows, prompt_col="p", completion_col="c").skipped.tolist() == [1, 2, 3]


def test_large_id_beside_a_missing_one_is_exact(tmp_path):
    rows = [{"text": "a", "id": 1234567890123456789}, {"text": "b"}]
    frame = pd.DataFrame({"text": ["a", "b"], "id": pd.array([rows[0]["id"], None], "Int64")})
    for source in (rows, frame, write_files(tmp_path, {"a.jsonl": "\n".join(map(json.dumps, rows))})):
        assert int(build_bytes(source, keep_cols="id").column("id")[0]) == 1234567890123456789


@pytest.mark.parametrize(
    "source, option, value",
    [
        ("a.jsonl", "delimiter", ";"),
        ("a.jsonl", "unit", "paragraph"),
        ("a.jsonl", "extensions", "txt"),
        ("a.jsonl", "storage_options", {"anon": True}),
        ("a.txt", "header", None),
        ("a.txt", "quoting", 3),
        (pd.DataFrame({"text": ["data"]}), "unit", "line"),
        (["some data"], "encoding", "cp1252"),
        (["some data"], "format", "csv"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_option_that_does_not_apply_is_refused(tmp_path, source, option, value):
    source = write_files(tmp_path, {source: ROW}) if isinstance(source, str) else source
    with pytest.raises(CorpusError, match=option):
        build_bytes(source, **{option: value})


def test_misspelled_option_suggests_closest_name(tmp_path):
    with pytest.raises(TypeError, match="'delimeter'.*'delimiter'"):
        build_bytes(write_files(tmp_path, {"a.csv": "text\ndata"}), delimeter=";")


def test_extensions_choose_among_a_globs_files(tmp_path):
    write_files(tmp_path, {"a.py": "data", "b.txt": "other"})
    assert build_texts(tmp_path / "*", extensions="py") == ["data"]
