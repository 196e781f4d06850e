"""Run inside a network namespace: counts the IP packets that a command sends off the host."""

import fcntl
import os
import select
import struct
import subprocess
import sys
import time

tunnel = os.open("/dev/net/tun", os.O_RDWR)
fcntl.ioctl(tunnel, 0x400454CA, struct.pack("16sH", b"lan0", 0x1001))  # TUNSETIFF: bare IP packets
for arguments in (
    "link set lo up",
    "addr add 192.0.2.1/24 dev lan0",
    "link set lan0 up multicast on",
    "route add default dev lan0",
):
    subprocess.run(["ip", *arguments.split()], check=True)

packet_count, deadline, has_run = 0, time.monotonic() + 120, False
with subprocess.Popen(sys.argv[1:], stderr=subprocess.PIPE) as process:
    while time.monotonic() < deadline and process.poll() is None:
        ready = select.select([tunnel, process.stderr], [], [], 0.1)[0]
        if tunnel in ready:
            packet_count += os.read(tunnel, 65536)[0] >> 4 == 4  # the kernel's own traffic is IPv6
        if process.stderr in ready and b"franka]: enabled" in os.read(
            process.stderr.fileno(), 65536
        ):
            deadline, has_run = time.monotonic() + 1, True
        if packet_count:
            break
    process.terminate()
print(packet_count if packet_count or has_run else "the stack did not run")
