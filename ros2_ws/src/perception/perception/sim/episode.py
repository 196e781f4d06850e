"""One closed-loop episode on simulated time, through the same safety supervisor as a live run."""

from collections.abc import Callable
from dataclasses import dataclass

from perception.config.rig import load_rig
from perception.control.obstacle_map import ObstacleMap
from perception.control.safety_supervisor import SafetySupervisor
from perception.control.watchdog import ClockReading
from perception.ros_io.messages import Message
from perception.sensors.synchronizer import ObservationSynchronizer
from perception.sim import drivers
from perception.sim.camera_poses import add_calibration_error, place_cameras
from perception.sim.instructions import Wording
from perception.sim.tasks import get_task
from perception.sim.world import World
from perception.types import SECOND, ActionChunk

_START_NS = 1_767_225_600 * SECOND  # arbitrary but nonzero: a controller reads 0 as "now"
_TICK_NS = SECOND // 50
_SETTLE_TIME_NS = 3 * SECOND // 2  # after a stop, during which the task may still succeed
_LATENCY_TICKS = 2  # from a frame to its action; an upper bound on the live latency


@dataclass(frozen=True)
class EpisodeConfig:
    """The parameters that, with a seed, determine an episode."""

    task: str = "place"
    views: str = "seen"
    wording: Wording = "fixed"
    cameras: int = 1


class SimEpisode:
    def __init__(self, config: EpisodeConfig, seed: int) -> None:
        self.rig = place_cameras(load_rig(), config.views, seed, config.cameras)
        true_rig = add_calibration_error(self.rig, seed)
        self.task = get_task(config.task)(true_rig, seed, _START_NS, config.wording)
        self.time_limit = self.task.time_limit
        self.stop_reason = ""  # why the supervisor disabled the arm, which ends the episode

    def run(
        self,
        on_message: Callable[[Message], None],
        select_action: Callable[[], ActionChunk | None],
        action_period: float,
        steps_per_frame: int = 1,
        jpeg: bool = False,
        checks_obstacles: bool = True,
    ) -> bool:
        """Returns whether the task succeeded within the time limit.

        Args:
            on_message: Called with each sensor message.
            select_action: Returns the action for the latest frames, or None to end the episode.
            action_period: Seconds between actions.
            checks_obstacles: Requires `steps_per_frame` to be 1.
        """
        task, world, rig = self.task, self.task.world, self.rig
        rig = rig if checks_obstacles else rig.model_copy(update={"stop_for_obstacles": False})
        supervisor, period = SafetySupervisor(rig), round(action_period * SECOND / _TICK_NS)
        synchronizer, obstacle_map = ObservationSynchronizer(rig), ObstacleMap(rig)
        try:
            for tick in range(round(self.time_limit * SECOND / _TICK_NS)):
                task.step_until(_START_NS + tick * _TICK_NS)
                now = ClockReading(world.now_ns, world.now_ns / SECOND)
                messages = [drivers.make_joint_state_message(world, rig)]
                supervisor.on_joints(world.q, world.width, now.ros_ns, now)
                if tick % (period * steps_per_frame) == 0:
                    messages += drivers.capture_camera_messages(world, rig, jpeg)
                for message in messages:
                    on_message(message)
                    if rig.stop_for_obstacles:
                        synchronizer.add_message(message)
                if tick % period == 0:
                    for camera in rig.cameras:
                        supervisor.on_camera(camera, now.ros_ns, now)
                    action = select_action()
                    if (succeeded := task.check_success()) or action is None:
                        return succeeded
                    chunk = action
                if tick % period == _LATENCY_TICKS:
                    supervisor.on_chunk(chunk, now)
                    if observation := synchronizer.poll_observation():
                        supervisor.on_obstacles(
                            obstacle_map.update(observation, supervisor.enabled), now
                        )
                if tick == _LATENCY_TICKS:
                    supervisor.enable(now)
                _apply_supervisor_command(world, supervisor, now)
                if tick > _LATENCY_TICKS and not supervisor.enabled:
                    self.stop_reason = supervisor.reason
                    if world.trajectory.end_ns < world.now_ns - _SETTLE_TIME_NS:
                        return task.check_success()
            return False
        finally:
            world.close()


def _apply_supervisor_command(
    world: World, supervisor: SafetySupervisor, now: ClockReading
) -> None:
    command = supervisor.step(now)
    if command.trajectory:
        world.follow_trajectory(command.trajectory)
    if command.gripper_width is not None:
        world.target_width = command.gripper_width
