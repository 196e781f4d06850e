"""Run inside a network namespace, which is the robot's PC. It makes another, the workstation."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from support.fake_drivers import FakeDrivers, assert_stopped, start_motion
from support.live import open_probe, run_cli


def run_ip_commands(*commands):
    for arguments in commands:
        subprocess.run(["ip", *arguments.split()], check=True)


def configure_interface(device, address):
    run_ip_commands(
        "link set lo up", f"addr add {address}/24 dev {device}", f"link set {device} up"
    )
    run_ip_commands(f"route add default dev {device}")


def wait_for_link(device):
    """DDS uses only the links that are running when it starts."""
    while b"state UP" not in subprocess.check_output(["ip", "link", "show", device]):
        time.sleep(0.1)


def run_workstation(rig):
    """With shared memory of its own, so that only the veth pair connects the two."""
    subprocess.run(["mount", "-t", "tmpfs", "none", "/dev/shm"], check=True)
    print(flush=True)
    input()
    configure_interface("far", "192.0.2.2")
    wait_for_link("far")
    arguments = "up", "--rig", rig, "--machine", "workstation", "--mode", "external"
    with suppress(KeyboardInterrupt), run_cli(*arguments), open_probe(rig) as probe:
        FakeDrivers(probe, ("camera", "actions"))
        probe.wait_for_duration(300)


def run_robot(rig):
    command = ["unshare", "--net", "--mount", sys.executable, __file__, "workstation", rig]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as workstation_process:
        try:
            workstation_process.stdout.readline()
            run_ip_commands(
                f"link add near type veth peer name far netns {workstation_process.pid}"
            )
            configure_interface("near", "192.0.2.1")
            print(file=workstation_process.stdin, flush=True)
            wait_for_link("near")
            with run_cli("up", "--rig", rig, "--machine", "robot"), open_probe(rig) as probe:
                drivers = FakeDrivers(probe, ("joints",))
                start_motion(drivers)
                # Removing its address simulates a link failure behind a switch.
                subprocess.run(
                    [
                        "nsenter",
                        "-t",
                        str(workstation_process.pid),
                        "-n",
                        "ip",
                        "addr",
                        "flush",
                        "far",
                    ],
                    check=True,
                )
                cut_ns = drivers.now_ns
                probe.wait_until(lambda: probe.has_status("franka", "disabled"))
                assert_stopped(drivers, cut_ns)
                assert not probe.set_enabled().success
                print(probe.statuses["franka"].message)
        finally:
            workstation_process.terminate()


if __name__ == "__main__":
    {"robot": run_robot, "workstation": run_workstation}[sys.argv[1]](Path(sys.argv[2]))
