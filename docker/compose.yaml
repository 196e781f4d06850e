# docker compose -f docker/compose.yaml up cpu
# To share frames with drivers outside the container, replace `shm_size` with `ipc: host` and
# `network_mode: host`. For a real arm, also mount franka_msgs, as docs/engines.md shows.
services:
  cpu:
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
    shm_size: 1gb  # each process takes 64 MiB, which is all that Docker gives by default
    stop_signal: SIGINT
  cuda:
    build: {context: .., dockerfile: docker/Dockerfile, target: cuda}
    shm_size: 1gb
    stop_signal: SIGINT
    volumes:
      - engines:/root/.cache/perception  # TensorRT builds for the card at the first start
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

volumes:
  engines:
