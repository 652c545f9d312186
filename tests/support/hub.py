"""Models from the Hugging Face hub."""

from tests.support.engines import Unavailable
from tests.support.needs import require


def fetch(model):
    """The model's folder. Only a hub that is out of reach makes it ``Unavailable``."""
    require("hub")
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    patterns = ["*.json", "*.txt", "*.model", "*.jinja", "model*.safetensors"]
    try:
        return snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"])
    except LocalEntryNotFoundError as error:
        raise Unavailable(f"The hub cannot be reached, and {model} is not in its cache") from error
