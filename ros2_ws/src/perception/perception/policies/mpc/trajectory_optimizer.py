"""Trajectory optimisation: computes an action sequence from the scene and its targets."""

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor

from perception.config.rig import Box
from perception.engines.cuda_stream import CudaStream
from perception.engines.runtime import Runtime
from perception.geometry import Array
from perception.policies.mpc.cape import CapeContext
from perception.policies.mpc.cem import CemBudget, CemSolver
from perception.policies.mpc.cost import OBJECT_COUNT, CostWeights, PlanningProblem
from perception.policies.mpc.goal_monitor import PlanningTargets
from perception.policies.mpc.initial_samples import build_initial_samples
from perception.policies.mpc.model import WorldModel
from perception.policies.mpc.networks import build_cost_network

_PADDING_POSITION = 9.0  # m; the coordinate of the dummy objects that pad to OBJECT_COUNT


class TrajectoryOptimizer:
    def __init__(
        self, model: WorldModel, runtime: Runtime, workspace: Box, weights: CostWeights
    ) -> None:
        self.engine = runtime.load(build_cost_network(model, weights))
        self._horizon = model.config.horizon
        self._table_height = float(model.network.object_detector.table)
        # Limit the minimum height and the yaw to the range of the recordings.
        (min_height, min_yaw), (_, max_yaw) = model.network.bounds.tolist()
        lower = [*workspace.min[:2], max(workspace.min[2], min_height), min_yaw, 0]
        self.bounds = np.array([lower, [*workspace.max, max_yaw, 1]], "f4")
        self.cem = CemSolver(self._horizon, torch.from_numpy(self.bounds).to(runtime.device))
        self._stream = CudaStream(runtime.device)
        self.action_sequence = np.empty((0, 5))  # the latest plan

    def build_problem(
        self,
        hand: Array,
        is_grasping: bool,
        objects: Array,
        targets: PlanningTargets,
        latent: Tensor,
        context: CapeContext,
    ) -> PlanningProblem:
        """Selects `OBJECT_COUNT` objects to simulate.

        First the one furthest from its target, then those closest to the previous plan's path.
        """
        waypoints = np.r_[hand[None], self.action_sequence][:, :3]
        path_points = np.linspace(waypoints, np.roll(waypoints, -1, 0), 8)[
            :, : max(len(waypoints) - 1, 1)
        ].reshape(-1, 3)
        goal_distances = np.linalg.norm(targets.object_positions - objects, axis=1)
        ranking_keys = cdist(objects, path_points).min(1) - _PADDING_POSITION * (
            goal_distances == goal_distances.max(initial=1e-6)
        )
        selected_indices = np.argsort(ranking_keys)[:OBJECT_COUNT]

        def select_and_pad(values: Array, pad_value: float) -> Array:
            padding = np.full((OBJECT_COUNT - len(selected_indices), *values.shape[1:]), pad_value)
            return np.concatenate([values[selected_indices], padding])

        object_attributes = np.c_[
            objects[:, 2] - self._table_height, np.full(len(objects), is_grasping)
        ]
        arrays = [
            hand,
            targets.hand,
            np.array([targets.hand_weight]),
            select_and_pad(objects, _PADDING_POSITION),
            select_and_pad(object_attributes, 0),
        ]
        arrays += [
            select_and_pad(targets.object_positions, _PADDING_POSITION),
            select_and_pad(targets.object_weights, 0),
            latent.numpy(),
        ]
        packed = self._upload("problem", np.concatenate([array.ravel() for array in arrays]))
        segments = zip(packed.split([array.size for array in arrays]), arrays, strict=True)
        return PlanningProblem._make(
            [*(flat.view(array.shape) for flat, array in segments), *context]
        )

    def __call__(self, problem: PlanningProblem, waypoints: Array, budget: CemBudget) -> Array:
        """Returns [H, 5]. On a GPU, this is a plan's only device synchronisation."""
        device_waypoints = self._upload("waypoints", waypoints)
        initial_samples = build_initial_samples(
            problem, device_waypoints, self._horizon, self.cem.generator
        )
        best_sequence, _ = self.cem.optimize(
            lambda x: self.engine(x, *problem)[0], problem.start, initial_samples, budget
        )
        self.action_sequence = best_sequence.cpu().numpy()
        return self.action_sequence

    def reset(self) -> None:
        self.cem.reset()
        self.action_sequence = self.action_sequence[:0]

    def _upload(self, name: str, values: Array) -> Tensor:
        with self._stream.activate():
            uploaded = self._stream.upload_array(name, values.astype("f4"))
        return self._stream.join_main(uploaded)[0]
