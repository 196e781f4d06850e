"""`perception record --teleop`: demonstrations, or corrections of a running policy."""

from contextlib import closing, suppress
from pathlib import Path

from perception.config.rig import Rig
from perception.control.teleop.config import TeleopConfig
from perception.control.teleop.device import Command
from perception.datasets.corrections import make_correction_message
from perception.errors import PerceptionError
from perception.nodes import topics
from perception.nodes.session import open_ros_session
from perception.nodes.tools.client import StackClient
from perception.nodes.tools.keyboard import use_cbreak_mode
from perception.nodes.tools.recorder import EpisodeRecorder
from perception.nodes.tools.teleop_input import TeleopInput

_KEYS = "[s]tart  [k]eep  [d]iscard  [h]ome  [q]uit"
_DEVICE_HELP = {
    "joy": "Hold the dead-man button to move.",
    "leader": "Hold the space bar, or the dead-man button of --joy, to follow the leader.",
    "keyboard": "Hold to move: arrows, Page Up and Down, 1 to 6 rotate. Gripper: [o]pen  [c]lose",
}
_DISCOVERY_TIMEOUT = 10.0  # seconds
_BRAKING_TIME = 0.6  # seconds, after which the supervisor accepts another motion


def record_teleoperation(
    rig: Rig, output_directory: Path, instruction: str, config: TeleopConfig
) -> None:
    with suppress(KeyboardInterrupt), open_ros_session(rig) as session, use_cbreak_mode():
        client = StackClient(session, rig)
        if not session.spin_until(client.has_supervisor, _DISCOVERY_TIMEOUT):
            mode = "--model DIR" if config.records_corrections else "--mode external"
            raise PerceptionError(
                "Teleoperation moves the arm through the safety supervisor, which does not answer "
                f"on {rig.resolve_topic(topics.ENABLE)}. Start `perception up {mode}` with the "
                "same --rig."
            )
        recorder = EpisodeRecorder(session, rig, output_directory, instruction, _KEYS)
        try:
            _TeleopSession(client, recorder, config).run()
        finally:
            recorder.finish_episode(keep=True)  # only a discard command deletes an episode


class _TeleopSession:
    def __init__(
        self, client: StackClient, recorder: EpisodeRecorder, config: TeleopConfig
    ) -> None:
        self._client, self._recorder, self._config = client, recorder, config
        self._input = TeleopInput(client, config, self._mark_correction)
        self._teleoperator = self._input.teleoperator
        self._was_correcting: bool | None = None  # the last value in the bag

    def run(self) -> None:
        print(f"{_DEVICE_HELP[self._config.device]}\nKeys: {_KEYS}", flush=True)
        with closing(self._input):
            self._execute_commands()

    def _execute_commands(self) -> None:
        client, commands = self._client, self._input.commands
        while True:
            client.session.spin_until(lambda: commands)
            if (command := commands.popleft()) == Command.QUIT:
                return
            if client.is_homing():  # the command that stops the arm must not start it again
                self._stop_arm()
                print("Homing is cancelled.", flush=True)
            elif command == Command.START:
                self._start_episode()
            elif command == Command.HOME:
                self._move_home()
            elif self._recorder.is_recording:
                self._finish_episode(keep=command == Command.KEEP)

    def _start_episode(self) -> None:
        if not self._config.records_corrections:
            if self._recorder.wait_for_sensors():
                self._recorder.start_episode()
        elif self._teleoperator.has_control and self._recorder.wait_for_sensors():
            try:
                self._start_policy()
            except PerceptionError as error:
                print(error, flush=True)

    def _start_policy(self) -> None:
        """Starts a rollout, or hands back within one."""
        client, teleoperator = self._client, self._teleoperator
        if not client.node.count_publishers(topic := client.rig.resolve_topic(topics.ACTIONS)):
            raise PerceptionError(f"No policy publishes on {topic}, so there is none to correct.")
        if not self._recorder.is_recording:
            client.start_trial(timeout=2.0)
            self._was_correcting = None
            teleoperator.reset()
            self._recorder.start_episode()
            self._mark_correction()
        else:
            client.enable_arm(timeout=1.0)
        client.session.spin_until(lambda: teleoperator.is_arm_enabled, 2)
        if self._input.commands:
            return  # a later command, such as to discard, must not follow a motion
        if teleoperator.is_dead_man_held(client.get_time_ns()):
            raise PerceptionError("Release the dead-man control, and then press start.")
        teleoperator.hand_back()
        print("The policy has control. The dead-man control takes over.", flush=True)

    def _mark_correction(self) -> None:
        is_correcting = self._teleoperator.is_correcting
        is_rollout = self._config.records_corrections and self._recorder.is_recording
        if is_rollout and is_correcting != self._was_correcting:
            self._was_correcting = is_correcting
            now_ns = self._client.get_time_ns()
            self._recorder.write_message(make_correction_message(is_correcting, now_ns))
            if is_correcting:
                print("You have control. Press start to hand back.", flush=True)

    def _finish_episode(self, keep: bool) -> None:
        self._stop_arm()  # closing a bag can outlast the supervisor's timeout
        self._recorder.finish_episode(keep)
        self._teleoperator.reset()
        if self._client.rig.simulated:
            self._client.wait_for_duration(_BRAKING_TIME)
            print(f"New scene: {self._client.call_trigger(topics.SIM_RESET).message}.", flush=True)

    def _move_home(self) -> None:
        if self._recorder.is_recording:
            print("Keep or discard the episode before going home.", flush=True)
            return
        self._stop_arm()
        self._client.wait_for_duration(_BRAKING_TIME)
        response = self._client.call_trigger(topics.HOME)
        success_text = "Going home. A command or the dead-man control stops the arm."
        print(success_text if response.success else f"No homing: {response.message}.", flush=True)

    def _stop_arm(self) -> None:
        self._teleoperator.has_control = True
        with suppress(PerceptionError):  # without a supervisor, the arm has stopped already
            self._client.set_enabled(False, timeout=2.0)
