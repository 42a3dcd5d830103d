"""Every kind of source against the same text in a list, and the command line against the function."""

import io
import json
import shutil
import subprocess
import sys
import tarfile
import zipfile
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import python_calamine
from compression import zstd

from benchmarks.common import Result, measure_seconds
from benchmarks.new_text import load_documents
from fastai_compactlm.ingest.build import build_corpus
from fastai_compactlm.sources.streams import decode_stream, open_raw, stat_local_file

GPT2, RUNS, END = "openai-community/gpt2", 3, "<|endoftext|>"


def run_build(source: object, scratch: Path, **options: object) -> None:
    shutil.rmtree(scratch / "corpus", ignore_errors=True)
    separator = END if str(getattr(source, "name", "")).startswith("separated") else None
    build_corpus(source, scratch / "corpus", progress=False, separator=separator, **options)


def unpack_only(path: Path) -> None:
    """Decompress or load `path` with its format's own library, as the baseline."""
    if path.suffix == ".xlsx":
        python_calamine.load_workbook(path).get_sheet_by_index(0).to_python()
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                archive.read(member)
    elif ".tar" in path.suffixes:
        with tarfile.open(path) as archive:
            for member in archive:
                archive.extractfile(member).read()
    else:
        with open_raw(file := stat_local_file(str(path), path.name)) as raw:
            decode_stream(raw, file, "utf-8").read()


def compare_with_list(title: str, texts: list[str], sources: dict, scratch: Path, tok: object) -> Iterator[Result]:
    """The target is half the speed of a list, or the decompressor's own rate where that is lower."""
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    list_speed = megabytes / measure_seconds(partial(run_build, texts, scratch, tok=tok), RUNS)
    for name, source in sources.items():
        ours = megabytes / measure_seconds(partial(run_build, source, scratch, tok=tok), RUNS)
        is_compressed = name.endswith((".xz", ".zip", ".tar", ".tar.gz", ".xlsx"))
        if (
            is_compressed
            and (unpacked := megabytes / measure_seconds(partial(unpack_only, source), RUNS)) < list_speed / 2
        ):
            yield Result(f"{title}, {name}", "MB/s", ours, "only unpacking it", unpacked, 1)
        else:
            yield Result(f"{title}, {name}", "MB/s", ours, "the same text as a list", list_speed, 0.5)


def write_tar(texts: Iterator[str] | list[str], path: Path) -> Path:
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for number, text in enumerate(texts):
            member, data = tarfile.TarInfo(f"docs/{number // 1000:03d}/{number:06d}.txt"), text.encode()
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def write_plain(frame: pd.DataFrame, directory: Path) -> dict[str, Path]:
    contents = {
        "docs.csv": frame.to_csv(index=False).encode(),
        "docs.jsonl": frame.to_json(orient="records", lines=True).encode(),
        "array.json": frame.to_json(orient="records").encode(),
        "columns.json": frame.to_json().encode(),
        "docs.parquet": frame.to_parquet(),
        "separated.txt": f"\n{END}\n".join(frame.text).encode(),
    }
    for name, content in contents.items():
        (directory / name).write_bytes(content)
    datasets.Dataset.from_pandas(frame).save_to_disk(directory / "save_to_disk")
    return {name: directory / name for name in [*contents, "save_to_disk"]}


def write_compressed(frame: pd.DataFrame, directory: Path) -> dict[str, Path]:
    lines = (directory / "docs.jsonl").read_bytes()
    long_window = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    (directory / "docs.jsonl.zst").write_bytes(long_window.compress(lines) + long_window.flush())
    (directory / "docs.jsonl.gz").write_bytes(pa.compress(lines, "gzip", asbytes=True))
    frame.to_json(directory / "docs.jsonl.xz", orient="records", lines=True, compression={"method": "xz", "preset": 1})
    frame.to_csv(directory / "csv.zip", compression={"method": "zip", "archive_name": "docs.csv"})
    frame.replace(r"[\0-\x08\x0b-\x1f]|^=", " ", regex=True).to_excel(directory / "docs.xlsx", engine="openpyxl")
    with zipfile.ZipFile(directory / "files.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for number, text in enumerate(frame.text):
            archive.writestr(f"docs/{number:06d}.txt", text)
    names = ["docs.jsonl.gz", "docs.jsonl.zst", "docs.jsonl.xz", "csv.zip", "docs.xlsx", "files.zip"]
    tars = {name: write_tar(list(frame.text), directory / name) for name in ("files.tar", "files.tar.gz")}
    return {name: directory / name for name in names} | tars


def measure_formats(texts: list[str], paragraphs: list[str], scratch: Path, tok: object) -> Iterator[Result]:
    frame = pd.DataFrame({"text": texts, "id": range(len(texts))})
    files = write_plain(frame, scratch) | write_compressed(frame, scratch)
    yield from compare_with_list("manuals, GPT-2", texts, files | {"DataFrame": frame}, scratch, tok)
    short = write_plain(pd.DataFrame({"text": paragraphs, "id": range(len(paragraphs))}), scratch)
    yield from compare_with_list(f"{len(paragraphs):,} paragraphs, GPT-2", paragraphs, short, scratch, tok)


def measure_tiny_files(paragraphs: list[str], scratch: Path, tok: object) -> Iterator[Result]:
    directory = scratch / "tiny"
    for number, text in enumerate(paragraphs[:100_000]):
        (directory / f"{number // 1000:03d}").mkdir(parents=True, exist_ok=True)
        (directory / f"{number // 1000:03d}" / f"{number:06d}.txt").write_bytes(text.encode())
    peer = measure_seconds(
        lambda: [path.read_text(encoding="utf-8") for path in sorted(directory.rglob("*.txt"))], RUNS
    )
    ours = measure_seconds(partial(run_build, directory, scratch, tok=tok), RUNS)
    yield Result("100,000 tiny files to a corpus, GPT-2", "s", ours, "only reading them, with pathlib", peer, 1, True)
    shutil.rmtree(directory)


def measure_second_build(scratch: Path, tok: object) -> Iterator[Result]:
    for name, tokenizer in {"GPT-2": tok, "words": None}.items():
        first = measure_seconds(partial(run_build, scratch / "docs.jsonl", scratch, tok=tokenizer), RUNS)
        second = measure_seconds(partial(build_corpus, scratch / "docs.jsonl", scratch / "corpus", tok=tokenizer), RUNS)
        yield Result(f"a second build of an 18 MB file, {name}", "s", second, "the first", first, 2, True)


def measure_peak_memory(source: Path) -> float:
    """Return the peak RSS in MB of a new process that builds `source` without workers. Linux only."""
    program = (
        "import sys; from fastai_compactlm.ingest.build import build_corpus\n"
        "build_corpus(*sys.argv[1:], tok='bytes', n_workers=0, progress=False)\n"
        "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
    )
    peak = subprocess.check_output([sys.executable, "-c", program, source, dest := source.with_name("measured")])
    source.unlink()
    shutil.rmtree(dest)
    return int(peak) * 1024 / 1e6


def compare_peak_memory(texts: list[str], scratch: Path) -> Iterator[Result]:
    """The text repeats, which gives no advantage: the byte tokenizer has no cache."""

    def write_json(path: Path, count: int) -> Path:
        prefix, delimiter, suffix = ("[", ",", "]") if path.suffix == ".json" else ("", "\n", "\n")
        records = [json.dumps({"text": text}) for text in texts]
        with path.open("w") as file:
            file.write(prefix + records[0])
            file.writelines(delimiter + record for record in islice(cycle(records), 1, count))
            file.write(suffix)
        return path

    count = 2 * 10**9 * len(texts) // sum(map(len, texts))
    ours, peer = (measure_peak_memory(write_json(scratch / name, count)) for name in ("big.json", "big.jsonl"))
    yield Result("peak memory of a build, a 2 GB JSON array", "MB", ours, "as JSON Lines", peer, 1 / 1.5, True)
    ours = measure_peak_memory(write_tar(islice(cycle(texts), 100_000), scratch / "many.tar"))
    peer = measure_peak_memory(write_json(scratch / "many.jsonl", 100_000))
    yield Result("peak memory of a build, a tar of 100,000 files", "MB", ours, "as JSON Lines", peer, 1 / 1.5, True)


def time_python(code: str, *args: object, repeats: int = 3) -> float:
    command = [sys.executable, "-c", code, *map(str, args)]
    return measure_seconds(partial(subprocess.run, command, check=True, capture_output=True), repeats)


def time_import() -> float:
    code = """
import time, fastai.text.all
start = time.perf_counter()
import fastai_compactlm.all
print(time.perf_counter() - start)"""
    return float(subprocess.check_output([sys.executable, "-W", "ignore", "-c", code]))


def measure_command_line(scratch: Path) -> Iterator[Result]:
    command = partial(time_python, "from fastai_compactlm.cli import main; main()")
    ours = command("info", scratch / "corpus")
    yield Result("`compactlm info` on 130,000 documents", "s", ours, "the limit", 1, 1, True)
    function = "import sys; from fastai_compactlm.ingest.build import build_corpus; build_corpus(*sys.argv[1:])"
    peer = time_python(function, scratch / "docs.jsonl", scratch / "by_function", repeats=1)
    ours = command("build", scratch / "docs.jsonl", scratch / "by_command", repeats=1)
    yield Result("`compactlm build` of 18 MB, words", "s", ours, "`build_corpus` in a new process", peer, 0.9, True)
    import_time = min(time_import() for _ in range(5))
    yield Result("importing `fastai_compactlm.all` after fastai", "s", import_time, "the limit", 0.1, 1, True)


def run(data: Path, scratch: Path) -> Iterator[Result]:
    from transformers import AutoTokenizer

    datasets.disable_progress_bars()
    tok, texts = AutoTokenizer.from_pretrained(GPT2), load_documents("manuals", scratch)
    paragraphs = [paragraph for text in texts for paragraph in text.split("\n\n") if paragraph.strip()]
    yield from measure_formats(texts, paragraphs, scratch, tok)
    yield from measure_tiny_files(paragraphs, scratch, tok)
    yield from measure_second_build(scratch, tok)
    yield from measure_command_line(scratch)
    yield from compare_peak_memory(texts, scratch)
