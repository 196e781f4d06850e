import torch
from torch.nn import functional as F

from perception.policies.dense.color_prior import ColorPrior
from perception.policies.dense.keypoints import HEATMAP_COUNT
from perception.policies.dense.training.losses import compute_color_loss
from support.dense import DENSE_CONFIG

RED, GREEN, BLUE = 1.5 * torch.eye(3) - 0.5
ORANGE = torch.tensor([0.65, 0.0, -0.65])
NAMED, CUED, ARBITRARY = range(3)  # what determines the anchor's colour in each task


def make_patch_summaries(cue_chroma):
    """[B, 2 frames, 8 patches, fields]. Only the first frame has the cue, which is raised."""
    summaries = torch.zeros(len(cue_chroma), 2, 8, 6)
    summaries[..., :3] = 0.3 * torch.randn_like(summaries[..., :3])
    summaries[:, 0, 3, :3], summaries[:, 0, 3, 5] = cue_chroma, 1
    return summaries


def train_prior():
    torch.manual_seed(0)
    prior = ColorPrior(DENSE_CONFIG, 3)
    optimizer = torch.optim.Adam(prior.parameters(), 0.01)
    tasks = torch.arange(3).repeat(8)
    for _ in range(120):
        cues, others = torch.stack([RED, GREEN])[torch.randint(2, (24,))], torch.randn(24, 3) / 2
        anchors = torch.stack([RED.expand(24, 3), cues, others])[tasks, torch.arange(24)]
        summaries = make_patch_summaries(cues).flatten(1, 2)
        optimizer.zero_grad()
        compute_color_loss(
            prior.predict_mixture(F.one_hot(tasks).float()),
            prior.compute_patch_logits(summaries),
            summaries[..., :3],
            F.pad(anchors, (0, 1), value=1)[:, None].expand(-1, HEATMAP_COUNT, -1),
        ).mean().backward()
        optimizer.step()
    return prior.requires_grad_(False)


def test_prior_penalizes_only_colors_that_demonstrations_rule_out():
    prior = train_prior()
    views = prior.summarize_views(make_patch_summaries(BLUE.expand(3, 3)))
    colors = prior(torch.eye(3), views, torch.zeros(3, 2))
    candidates = torch.stack([RED, ORANGE, BLUE]).expand(3, -1, -1)
    red, orange, blue = colors.compute_log_kernel(candidates)[:, 0].T
    assert red[NAMED] > -1 > -6 > orange[NAMED]
    assert blue[CUED] > -1 > -6 > red[CUED]  # although no training cue was blue
    assert (red - blue)[ARBITRARY].abs() < 1
