"""Run inside a network namespace: runs commands on a real Ray cluster and kills one worker."""

import os
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from perception.cli.main import main
from perception.datasets.feature_cache import FeatureJob, cache_features
from perception.datasets.rosbag_source import RosbagSource
from perception.errors import PerceptionError
from perception.utils.parallel import parallel_map, use_cluster
from perception.vision.backbone import load_backbone
from perception.vision.config import EncoderConfig, MemoryConfig

ADDRESS = "127.0.0.1:6379"


def kill_writer_process(directory, killed_pids):
    while not killed_pids:
        for process in psutil.Process().children(recursive=True):
            try:
                if any(file.path.startswith(str(directory)) for file in process.open_files()):
                    process.kill()
                    killed_pids.append(process.pid)
                    return
            except psutil.Error:
                continue
        time.sleep(0.05)


def raise_job_error(job):
    raise PerceptionError(f"job {job} failed")


def build_feature_cache(bag, directory):
    vit, encoder = load_backbone(EncoderConfig())
    directory.mkdir()
    job = FeatureJob(
        RosbagSource(bag), encoder, MemoryConfig(), vit.channels, 2.0, 2, cache_directory=directory
    )
    return parallel_map(cache_features, [job], "")[0].path


def run_commands(output_directory):
    killed_pids = []
    kill_thread = threading.Thread(
        target=kill_writer_process, args=(output_directory / "bags/.unfinished", killed_pids)
    )
    kill_thread.daemon = True
    kill_thread.start()
    arguments = f"collect --episodes 2 --seed 7000 --views unseen --ray {ADDRESS}"
    arguments += f" --out {output_directory}/bags"
    assert main(arguments.split()) == 0
    assert killed_pids
    with use_cluster(
        ADDRESS, [output_directory]
    ):  # one worker for the rest, since each takes seconds to start
        assert main(f"replay {output_directory}/bags --out {output_directory}/report".split()) == 0
        build_feature_cache(
            min((output_directory / "bags").iterdir()), output_directory / "features"
        )
        assert main(f"eval --episodes 1 --seed 300000 --out {output_directory}/scores".split()) == 0
        try:
            parallel_map(raise_job_error, [7], "")
        except PerceptionError as error:
            print(error)


if __name__ == "__main__":
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_TOKEN": secrets.token_hex()}
    with tempfile.TemporaryDirectory() as temporary_directory:
        arguments = ["start", "--head", "--block", "--num-cpus=1", "--include-dashboard=false"]
        arguments += [
            "--node-ip-address=127.0.0.1",
            f"--temp-dir={temporary_directory}",
            "--object-store-memory=100000000",
        ]
        with subprocess.Popen(
            [Path(sys.executable).with_name("ray"), *arguments], stdout=subprocess.PIPE, text=True
        ) as head:
            try:
                next(line for line in head.stdout if "--block" in line)
                run_commands(Path(sys.argv[1]))
            finally:
                head.terminate()
