"""Download the models and tokenizers that the tests and notebooks load, so that no test waits for the network."""

import time

from huggingface_hub import snapshot_download

TOKENIZER_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
MODELS = [
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "sentence-transformers/all-MiniLM-L6-v2",
]
TOKENIZERS = [
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M",
    "google-bert/bert-base-uncased",
    "FacebookAI/xlm-roberta-base",
    "google-t5/t5-small",
]


def download_files(name: str, patterns: list[str], attempt_count: int = 4) -> None:
    for attempt in range(1, attempt_count + 1):
        try:
            snapshot_download(name, allow_patterns=patterns, ignore_patterns=["onnx/*", "coreml/*", "openvino/*"])
            return
        except Exception as error:
            if attempt == attempt_count:
                raise
            print(f"Attempt {attempt} to download {name} failed: {error!r}")
            time.sleep(2**attempt)


for name in MODELS + TOKENIZERS:
    download_files(name, TOKENIZER_FILES + ["model.safetensors"] * (name in MODELS))
