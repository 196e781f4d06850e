# docker build -f docker/Dockerfile --target cpu|cuda|test .
ARG FLAVOUR=cpu

FROM ros:jazzy-ros-base AS base
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        libegl1 libgl1 libgl1-mesa-dri make python3-venv \
        ros-jazzy-control-msgs ros-jazzy-controller-manager-msgs ros-jazzy-launch-testing-ros \
        ros-jazzy-realsense2-camera ros-jazzy-visualization-msgs \
    && rm -rf /var/lib/apt/lists/*
# franka_msgs has no Jazzy binary, and must match the arm's driver. Mount install/franka_msgs of the
# franka_ros2 workspace at /opt/franka_msgs.
ENV LD_LIBRARY_PATH=/opt/franka_msgs/lib PYTHONPATH=/opt/franka_msgs/lib/python3.12/site-packages
ENV PIP_NO_CACHE_DIR=1
WORKDIR /perception
COPY . .
ENTRYPOINT ["/perception/docker/entrypoint.sh"]
CMD ["ros2", "launch", "perception", "bringup.launch.py"]

FROM base AS cpu
# PyTorch's own CPU build is 3 GB smaller than its default one.
RUN . /opt/ros/jazzy/setup.sh \
    && PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu make ros

# CUDA and TensorRT come as wheels. The host needs the NVIDIA driver and container toolkit.
FROM base AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics
RUN . /opt/ros/jazzy/setup.sh && make ros MORE_EXTRAS=,tensorrt

# hadolint ignore=DL3006
FROM ${FLAVOUR} AS test
RUN docker/entrypoint.sh make test-ros
