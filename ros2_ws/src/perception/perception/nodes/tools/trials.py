"""`perception eval --rig`: trials on a real arm, with an operator who marks each outcome."""

from contextlib import suppress
from pathlib import Path

from perception.errors import PerceptionError
from perception.evaluation.success_rate import compute_success_rate
from perception.nodes import topics
from perception.nodes.graph import LaunchOptions, describe_processes
from perception.nodes.process_group import ProcessGroup
from perception.nodes.session import open_ros_session
from perception.nodes.tools.client import STARTUP_TIMEOUT, StackClient
from perception.nodes.tools.keyboard import (
    flush_keyboard_input,
    is_key_pressed,
    read_key,
    use_cbreak_mode,
)
from perception.utils.files import write_json

_IDLE_PROMPT = "[s]tart a trial  [h]ome  [r]ecover  [q]uit"
_TRIAL_PROMPT = "Any key stops the arm: [y] it succeeded  [n] it failed  [d] it does not count"


def run_trials(options: LaunchOptions, trial_count: int, output_directory: Path) -> None:
    """The summary is written after every trial, so that none is ever lost."""
    if (summary := output_directory / "summary.json").exists():
        raise PerceptionError(f"{summary} exists already. Choose another --out.")
    rig = options.load_rig()
    processes = describe_processes(options, split=False)
    outcomes = list[str]()
    output_directory.mkdir(parents=True, exist_ok=True)
    with (
        suppress(KeyboardInterrupt),
        ProcessGroup(processes, quiet=True) as process_group,
        open_ros_session(rig) as session,
        use_cbreak_mode(),
    ):
        session.checks.append(process_group.check_processes)
        client = StackClient(session, rig)
        client.set_enabled(False)  # a simulated rig would be enabled automatically
        session.spin_until(
            lambda: client.get_status("camera") not in ("no answer", "inactive"), STARTUP_TIMEOUT
        )
        while len(outcomes) < trial_count:
            flush_keyboard_input()
            print(f"Trial {len(outcomes) + 1} of {trial_count}. {_IDLE_PROMPT}", flush=True)
            if (key := _wait_for_key(client)) == b"q":
                break
            if key in (b"h", b"r"):
                print(client.call_trigger(topics.HOME if key == b"h" else topics.RECOVER).message)
            elif key == b"s" and (outcome := _run_trial(client, options.mode)) is not None:
                outcomes.append(outcome)
                failures = {number: reason for number, reason in enumerate(outcomes, 1) if reason}
                record = compute_success_rate(len(outcomes), len(failures)) | {"failures": failures}
                write_json(summary, {"rig": str(options.rig), **record})
    if outcomes:
        print(f"{outcomes.count('')} of {len(outcomes)} trials succeeded. Wrote {summary}")


def _wait_for_key(client: StackClient) -> bytes:
    """Prints the supervisor's status changes while waiting. Any key stops a moving arm."""
    status = client.get_status("franka")
    while not is_key_pressed():
        client.session.spin_until(lambda: is_key_pressed() or client.get_status("franka") != status)
        if status != (status := client.get_status("franka")):
            print(f"  {status}", flush=True)
    client.set_enabled(False)
    key = read_key()
    return b"" if status == "going home" else key  # the key that stops it must not start it


def _run_trial(client: StackClient, mode: str) -> str | None:
    """Empty for a success, the final status for a failure, and None for a discarded trial."""
    try:
        client.start_trial(timeout=1.0)
    except PerceptionError as error:
        print(error)
        return None
    print(_TRIAL_PROMPT, flush=True)
    client.session.spin_until(lambda: is_key_pressed() or client.get_status("franka") != "enabled")
    final_status = client.get_status(mode if client.get_status("franka") == "enabled" else "franka")
    if not is_key_pressed():
        print(f"  {final_status}", flush=True)
    while (key := _wait_for_key(client)) not in (b"y", b"n", b"d", b"q"):
        print("Stopped. [y], [n] or [d]?", flush=True)
    return {b"y": "", b"n": final_status}.get(key)
