#!/usr/bin/env bash
set -e
# shellcheck disable=SC1091
source /opt/ros/jazzy/setup.bash
# shellcheck disable=SC1091
source /perception/ros2_ws/install/local_setup.bash
export PATH="$PATH:/perception/.venv/bin"
exec "$@"
