"""Persistent reasons why a real arm cannot be enabled."""

import math

from perception.config.rig import MAX_ACTION_TIMEOUT, Rig
from perception.control.watchdog import MAX_ACTION_AGE, InputTiming

_PERIOD_MARGIN = 1.5  # of the measured period, for the suggested `action_timeout`


def find_action_timing_fault(rig: Rig, timing: InputTiming) -> str | None:
    measured = (
        f"actions arrive every {1000 * timing.period:.0f} ms, "
        f"{1000 * timing.latency:.0f} ms after their stamp (p50)"
    )
    hint = "use a faster machine, fewer cameras or a lower resolution"
    if timing.latency > MAX_ACTION_AGE:
        return f"{measured}, and the limit is {1000 * MAX_ACTION_AGE:.0f} ms; {hint}"
    if timing.period > rig.action_timeout:
        timeout = math.ceil(10 * _PERIOD_MARGIN * timing.period) / 10
        if timeout <= MAX_ACTION_TIMEOUT:
            hint += f", or set `action_timeout: {timeout}` in the rig"
        return f"{measured}, which is too slow for `action_timeout: {rig.action_timeout}`; {hint}"
    return None
