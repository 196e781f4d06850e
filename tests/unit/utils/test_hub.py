"""Which revision of an encoder is loaded, for each state of the Hugging Face cache."""

from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants

from perception.errors import PerceptionError
from perception.policies.language.config import LanguageConfig
from perception.utils.hub import PINNED_REVISIONS, fetch_file, verify_digest
from perception.vision.config import EncoderConfig

BACKBONE, FILE = EncoderConfig().backbone, "config.json"


@pytest.fixture
def download(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock := Mock(return_value="downloaded"))
    return mock


def cache_as_main(cache_directory, commit):
    repository = cache_directory / f"models--{BACKBONE.replace('/', '--')}"
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    (snapshot / FILE).touch()
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs/main").write_text(commit)
    return snapshot / FILE


@pytest.mark.parametrize("source", [BACKBONE, LanguageConfig.model_fields["encoder"].default])
def test_default_encoder_downloads_pinned_commit(source, download):
    fetch_file(source, FILE)
    download.assert_called_once_with(source, FILE, revision=PINNED_REVISIONS[source])


@pytest.mark.parametrize(("timeout", "expected"), [(30, 30), (1_500_000_000, 24 * 86_400)])
def test_metadata_timeout_is_clamped_to_epoll_range(timeout, expected, download, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", timeout)
    fetch_file(BACKBONE, FILE)
    assert expected == constants.HF_HUB_ETAG_TIMEOUT


def test_other_backbone_downloads_main(download):
    fetch_file("google/vit-base-patch16-224", FILE)
    assert download.call_args.kwargs == {"revision": "main"}


def test_cached_pinned_commit_takes_precedence_over_main(download, tmp_path):
    expected = cache_as_main(tmp_path, PINNED_REVISIONS[BACKBONE])
    cache_as_main(tmp_path, "f" * 40)
    assert fetch_file(BACKBONE, FILE) == expected
    download.assert_not_called()


def test_cache_of_other_commit_works_offline(download, tmp_path):
    expected = cache_as_main(tmp_path, "0" * 40)
    assert fetch_file(BACKBONE, FILE) == expected
    download.assert_not_called()


def test_digest_mismatch_names_pinned_commit():
    with pytest.raises(PerceptionError, match=f"--revision {PINNED_REVISIONS[BACKBONE]}"):
        verify_digest(BACKBONE, {"weight": torch.zeros(1)}, "other")
