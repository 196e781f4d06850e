import pytest
import torch
import transformers
from torch.nn import functional as F

from perception.errors import PerceptionError
from perception.utils.hub import fetch_file
from perception.vision.backbone import load_backbone
from perception.vision.config import EncoderConfig
from perception.vision.preprocessing import resize_image
from perception.vision.samples import load_sample_observations
from support.data import load_shelf_observations

TINY_ARCHITECTURE = {
    "hidden_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 3,
    "image_size": 56,
    "patch_size": 14,
}
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def compute_actual_and_expected_features(config, reference_model, **options):
    vit, config = load_backbone(config)
    image = resize_image(torch.tensor(load_sample_observations(1)[1].frames[0].color), config)
    pixels = (image / 255 - torch.tensor(config.mean)) / torch.tensor(config.std)
    with torch.no_grad():
        expected = reference_model.eval()(pixels.permute(0, 3, 1, 2), **options).last_hidden_state
    return vit(image)[0], expected[:, -config.patches :]


@pytest.mark.parametrize("blocks", [2, 12])
def test_dinov2_matches_transformers(blocks):
    for name in ("config.json", "model.safetensors"):  # from the cache, so no request is sent
        directory = fetch_file("facebook/dinov2-small", name).parent
    reference_model = transformers.AutoModel.from_pretrained(directory, num_hidden_layers=blocks)
    torch.testing.assert_close(
        *compute_actual_and_expected_features(EncoderConfig(blocks=blocks), reference_model),
        atol=2e-3,
        rtol=1e-3,
    )


@pytest.mark.parametrize("family", ["Dinov2WithRegisters", "ViT"])
def test_local_backbone_matches_transformers(family, tmp_path):
    torch.manual_seed(0)
    reference_model = getattr(transformers, f"{family}Model")(
        getattr(transformers, f"{family}Config")(**TINY_ARCHITECTURE)
    )
    for parameter in reference_model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    reference_model.save_pretrained(tmp_path)
    config = EncoderConfig(backbone=str(tmp_path), blocks=3, width=84, height=42, **IMAGENET)
    options = {"interpolate_pos_encoding": True} if family == "ViT" else {}
    torch.testing.assert_close(
        *compute_actual_and_expected_features(config, reference_model, **options),
        atol=1e-3,
        rtol=1e-3,
    )


def test_resized_patch_kernel_preserves_features():
    color = torch.tensor(load_shelf_observations()[7].frames[0].color)
    configs = EncoderConfig(), EncoderConfig(width=320, height=240, patch=20)
    default_features, resized_features = (
        load_backbone(config)[0](resize_image(color, config))[0] for config in configs
    )
    assert F.cosine_similarity(default_features, resized_features, dim=-1).mean() > 0.95


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"digest": "0"}, "not those that this model was trained on"),
        ({"blocks": 13}, "only 12 blocks"),
    ],
)
def test_load_backbone_rejects_mismatched_config(overrides, expected_message):
    with pytest.raises(PerceptionError, match=expected_message):
        load_backbone(EncoderConfig(**overrides))
