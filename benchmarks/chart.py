"""`python -m benchmarks.chart` draws the README's chart from the tables in docs/benchmarks.md."""

from pathlib import Path

from matplotlib import pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
BARS = {
    "ULMFiT, file to trained epoch, against stock fastai": "ULMFiT: time",
    "Chat fine-tuning, file to trained epoch, against TRL": "chat fine-tuning: time",
    "An epoch behind a system prompt, against TRL": "system: epoch",
    "A DPO epoch, against TRL": "DPO: one epoch, with the reference",
    "Pretraining to one loss, against our GPT-2 recipe": "time to that loss",
    "Preparing preference pairs, against TRL": "100,000 preference pairs, from GSM8K",
    "Preparing conversations, against TRL": "100,000 conversations of 63 MB",
    "Tokenizing words, against stock fastai": "`from_df`, dictionary, first call in a process",
    "Tokenizing for GPT-2, against datasets.map": "GPT-2's, dictionary",
    "Batches of 16x1024 from a disk, against litdata": "stream, 16x1024",
    "Batches from a bucket, against litdata": "an epoch through a cache of a tenth",
}

if __name__ == "__main__":
    rows = [line[2:].split(" | ") for line in (DOCS / "benchmarks.md").read_text(encoding="utf-8").splitlines()]
    gains = [float(next(row[4] for row in rows if row[0] == what).strip("*x |")) for what in BARS.values()]
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "headlines"}
    figure, axes = plt.subplots(figsize=(8, 4), layout="constrained")
    axes.bar_label(axes.barh(list(BARS), gains, color="#3b75af"), fmt="%.3gx", padding=3)
    axes.set(xlabel="times as fast as the peer, on two CPU cores", xlim=(0, 1.1 * max(gains)))
    axes.axvline(1, color="gray", linewidth=0.8, zorder=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.savefig(DOCS / "headlines.svg", metadata={"Date": None, "Creator": None})
