"""Models from the Hugging Face hub."""

from tests.support.engines import Unavailable


def fetch(model):
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "*.model", "*.jinja", "model*.safetensors"]
    try:
        return snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"])
    except Exception as error:
        raise Unavailable(f"{model} cannot be downloaded: {error}") from error
