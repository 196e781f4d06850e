"""The success count and its confidence interval."""

from typing import Any

from scipy.stats import binomtest


def compute_success_rate(episode_count: int, failure_count: int) -> dict[str, Any]:
    """Return the counts and the 95% Wilson interval of the success rate."""
    interval = binomtest(episode_count - failure_count, episode_count).proportion_ci(
        method="wilson"
    )
    bounds = [round(interval.low, 4), round(interval.high, 4)]
    return {
        "episodes": episode_count,
        "successes": episode_count - failure_count,
        "interval": bounds,
    }
