import numpy as np
import torch

from perception.policies.dense.keypoints import KEYFRAME_COUNT
from perception.policies.dense.pose_regressor import PoseRegressor
from perception.policies.dense.training.augmentation import RigidTransform
from perception.policies.modules.point_encoder import PointFeatureEncoder, PointFeatures
from support.dense import DENSE_CONFIG

POINT_COUNT = DENSE_CONFIG.encoder.patches * DENSE_CONFIG.encoder.grid**2


@torch.no_grad()
def test_pose_regressor_is_equivariant_to_yaw():
    torch.manual_seed(0)
    regressor, encoder = PoseRegressor(DENSE_CONFIG), PointFeatureEncoder(DENSE_CONFIG.encoder, 8)
    points = torch.randn(1, POINT_COUNT, 3) * torch.tensor([0.06, 0.02, 0.01])
    cells, logits = torch.rand(1, POINT_COUNT, 16), torch.randn(1, KEYFRAME_COUNT, POINT_COUNT)
    queries = torch.randn(1, KEYFRAME_COUNT, DENSE_CONFIG.query_width)
    camera, base_vectors = (
        torch.tensor([[0.7, 0.2, 0.6]]),
        0.3 * torch.randn(1, KEYFRAME_COUNT, 3, 3),
    )

    def predict_poses(points, camera, base_vectors):
        features = PointFeatures(None, points, torch.ones(1, POINT_COUNT), cells)
        return regressor(encoder, features, logits, queries, camera, base_vectors)

    transform = RigidTransform.sample_planar(torch.zeros(1, 3), np.pi, 0, np.random.default_rng(4))
    actual = predict_poses(*map(transform.rotate_vectors, (points, camera, base_vectors)))
    expected = transform.transform_keypoints(predict_poses(points, camera, base_vectors))
    assert transform.rotation[0, 0, 0] < 0.5
    torch.testing.assert_close(actual.pack(), expected.pack(), atol=1e-3, rtol=0)
