"""Benchmark corpora without repetition, from Debian's packages. It needs `apt-get`."""

import gzip
import io
import re
import subprocess
import tarfile
from collections.abc import Iterator
from pathlib import Path

SOURCES = {  # each package, and the files of it that hold the text
    "manuals": {"python3.11-doc": r"\.rst\.txt$", "perl-doc": r"\.pod$"},
    "dictionary": {"dict-gcide": r"\.dict\.dz$"},
}
CORPUS_SIZE, DOCUMENT_SIZE = 18_000_000, 2_000  # in characters


def _read_files(package: str, pattern: str, scratch: Path) -> Iterator[str]:
    if not list(scratch.glob(f"{package}_*.deb")):
        subprocess.run(["apt-get", "download", package], cwd=scratch, check=True, capture_output=True)
    unpacked = subprocess.check_output(["dpkg-deb", "--fsys-tarfile", next(scratch.glob(f"{package}_*.deb"))])
    with tarfile.open(fileobj=io.BytesIO(unpacked)) as archive:
        for member in archive:
            if member.isfile() and re.search(pattern, member.name):
                data = archive.extractfile(member).read()
                yield (gzip.decompress(data) if member.name.endswith(".dz") else data).decode(errors="replace")


def load_documents(name: str, scratch: Path) -> list[str]:
    """Return about 18 MB of documents made of whole paragraphs. No paragraph of 100 characters or more repeats."""
    seen, documents, paragraphs, size = set(), [], [], 0
    for package, pattern in SOURCES[name].items():
        for paragraph in (
            paragraph for text in _read_files(package, pattern, scratch) for paragraph in text.split("\n\n")
        ):
            if size < CORPUS_SIZE and paragraph.strip() and (len(paragraph) < 100 or paragraph not in seen):
                seen.add(paragraph)
                paragraphs.append(paragraph)
                size += len(paragraph) + 2
            if sum(map(len, paragraphs)) >= DOCUMENT_SIZE:
                documents.append("\n\n".join(paragraphs))
                paragraphs = []
    return documents
