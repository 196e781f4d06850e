"""Checkpoints in the Hugging Face layout.

They are read directly, because importing `transformers` takes longer than the rest of start-up.
"""

import hashlib
import os
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from perception.errors import PerceptionError

# The commits of the default encoders that the shipped models were trained with.
PINNED_REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
}
_MAX_TIMEOUT = 24 * 86_400  # seconds; epoll takes its timeout as 32-bit milliseconds


def fetch_file(source: str, name: str) -> Path:
    """Return the file's local path. A cached file needs no request, so runs work offline."""
    if Path(source).is_dir() or Path(source).is_absolute():
        return Path(source) / name
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import huggingface_hub as hub
    from huggingface_hub import constants

    # httpcore2 raises OverflowError on connecting if the environment sets a longer timeout.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT)
    revision = PINNED_REVISIONS.get(source, "main")
    try:
        # A cache filled from the main branch remains usable: `verify_digest` verifies its weights.
        for cached_revision in (revision, "main"):
            cached = hub.try_to_load_from_cache(source, name, revision=cached_revision)
            if isinstance(cached, str):
                return Path(cached)
        return Path(hub.hf_hub_download(source, name, revision=revision))
    except Exception as error:  # the hub client passes on the errors of whichever HTTP library
        raise PerceptionError(
            f"Cannot download {name} of {source} ({type(error).__name__}). Check the name, "
            "and run `perception build` once with a network connection."
        ) from error


def read_weights(source: str, block_count: int) -> dict[str, Tensor]:
    """Read the weights of the embeddings, the first `block_count` blocks and the final norm."""
    path = fetch_file(source, "model.safetensors")
    try:
        with safe_open(path, "pt") as file:
            # Checkpoints with a task head put the model's name in front.
            names = {key.removeprefix("vit.").removeprefix("dinov2."): key for key in file.keys()}  # noqa: SIM118
            prefixes = (
                "embeddings.",
                "layernorm.",
                *(f"encoder.layer.{i}." for i in range(block_count)),
            )
            return {
                n: file.get_tensor(k).float() for n, k in names.items() if n.startswith(prefixes)
            }
    except (OSError, SafetensorError) as error:
        raise PerceptionError(f"Cannot read {path}: {error}. Download it again.") from error


def verify_digest(source: str, weights: dict[str, Tensor], expected: str | None) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].numpy().data)
    if expected not in (None, digest.hexdigest()):
        hint = "Restore them"
        if revision := PINNED_REVISIONS.get(source):
            hint += f" with `hf download {source} model.safetensors --revision {revision}`"
        raise PerceptionError(
            f"The weights of {source} are not those that this model was trained on. "
            f"{hint}, or train the model again."
        )
    return digest.hexdigest()
