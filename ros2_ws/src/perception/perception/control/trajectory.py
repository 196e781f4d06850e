"""A joint trajectory, interpolated as `joint_trajectory_controller` does it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.polynomial.polynomial import polyder, polyval

from perception.geometry import Array
from perception.types import SECOND


def _compute_hermite_bases(orders: int) -> list[Array]:
    """The Hermite basis through `orders` derivatives at each end, and its own derivatives.

    Rows: powers of the fraction of a segment. Columns: the states at its start, then at its end.
    """
    monomials, basis = np.eye(2 * orders), np.zeros((6, 2, 3))
    conditions = [polyval(end, polyder(monomials, d)) for end in (0, 1) for d in range(orders)]
    basis[: 2 * orders, :, :orders] = np.linalg.inv(conditions).reshape(-1, 2, orders)
    return [polyder(basis.reshape(6, 6), d) for d in range(4)]


_BASES = {orders: _compute_hermite_bases(orders) for orders in (1, 2, 3)}


@dataclass(frozen=True)
class JointTrajectory:
    stamps_ns: Array  # [T] int64, strictly increasing
    states: Array  # [T, 3, J]: position, velocity and acceleration
    orders: int = 3  # rows of `states` that are given: 1 is linear, 2 cubic, 3 quintic

    @classmethod
    def from_position(cls, stamp_ns: int, q: Array) -> Self:
        return cls(np.array([stamp_ns]), np.stack([q, np.zeros(len(q)), np.zeros(len(q))])[None])

    @property
    def end_ns(self) -> int:
        return int(self.stamps_ns[-1])

    def splice_trajectory(self, new: "JointTrajectory", now_ns: int) -> "JointTrajectory":
        """What the controller follows from now, with `interpolate_from_desired_state`: only the
        new one, interpolated from the current command if it starts after `now_ns`."""
        if new.stamps_ns[0] <= now_ns:
            return new
        state = np.stack([self.sample(np.array([now_ns]), order) for order in range(3)], axis=1)
        return JointTrajectory(np.r_[now_ns, new.stamps_ns], np.r_[state, new.states], new.orders)

    def sample(self, stamps_ns: Array, derivative: int = 0) -> Array:
        """[len(stamps_ns), J]. Outside the trajectory, its first or last state holds."""
        knots = self.stamps_ns
        if len(knots) == 1:
            return np.repeat(self.states[:, derivative], len(stamps_ns), axis=0)
        clipped_ns = stamps_ns.clip(knots[0], knots[-1])
        segment = np.searchsorted(knots, clipped_ns, side="right").clip(max=len(knots) - 1) - 1
        span_ns = (knots[segment + 1] - knots[segment])[:, None]
        powers = ((clipped_ns - knots[segment])[:, None] / span_ns) ** np.arange(6 - derivative)
        weights = (
            powers
            @ _BASES[self.orders][derivative]
            * (span_ns / SECOND) ** (np.arange(6) % 3 - derivative)
        )
        ends = np.concatenate([self.states[segment], self.states[segment + 1]], axis=1)
        return np.asarray(np.einsum("nk,nkj->nj", weights, ends))
