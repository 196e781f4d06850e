"""Serves Meta-World's tasks over a pipe, since it pins a MuJoCo older than ours."""

import sys
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection

import metaworld
import mujoco
import numpy as np
from metaworld.policies import ENV_POLICY_MAP

WIDTH, HEIGHT = 448, 336
CAMERA_POSITION, CAMERA_TARGET = np.array([0.6, 0.35, 0.72]), np.array([0, 0.68, 0.1])


class MetaWorldServer:
    def __init__(self):
        self.task = self.renderer = None

    def reset(self, task, seed):
        """Returns the robot's state. `seed` determines the object and goal positions."""
        if task != self.task:
            self._load_task(task)
        # A reset samples the layout twice, and its first image can show parts of both. So the
        # layout is sampled first and then frozen, as in Meta-World's own `set_task`.
        self.env.seed(seed)
        self.env._freeze_rand_vec = False
        self.env.reset_model()
        self.env._freeze_rand_vec = True
        self.observation, _ = self.env.reset()
        self.expert = ENV_POLICY_MAP[f"{task}-v3"]()
        return self._get_robot_state()

    def step(self, action):
        """Returns the robot's state, the action and the success flag. None runs the expert."""
        if action is None:
            action = self.expert.get_action(self.observation)
        action = np.clip(action, -1, 1)
        self.observation, *_, info = self.env.step(action)
        return self._get_robot_state(), action.tolist(), bool(info["success"])

    def get_camera_parameters(self):
        focal = HEIGHT / 2 / np.tan(np.radians(self.env.model.vis.global_.fovy) / 2)
        return WIDTH, HEIGHT, float(focal), CAMERA_POSITION.tolist(), CAMERA_TARGET.tolist()

    def render_frame(self):
        """Returns colour and depth from one render pass, as bytes with the bottom row first."""
        renderer, model = self.renderer, self.env.model
        renderer.update_scene(self.env.data, self.camera)
        color = np.empty((HEIGHT, WIDTH, 3), "u1")
        z = np.empty((HEIGHT, WIDTH), "f4")
        mujoco.mjr_render(renderer._rect, renderer.scene, renderer._mjr_context)
        mujoco.mjr_readPixels(color, z, renderer._rect, renderer._mjr_context)
        near, far = (x * model.stat.extent for x in (model.vis.map.znear, model.vis.map.zfar))
        return color.tobytes(), (near / (1 - z * (1 - near / far))).astype("f4").tobytes()

    def close_renderer(self):
        if self.renderer:
            self.renderer.close()

    def _get_robot_state(self):
        """The tool centre point, its setpoint, and the gripper's opening in [0, 1]."""
        position = self.env.tcp_center
        setpoint = position + self.env.data.mocap_pos[0] - self.env.get_endeff_pos()
        return position.tolist(), setpoint.tolist(), float(self.observation[3])

    def _load_task(self, task):
        self.close_renderer()
        environments = metaworld.ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE
        self.task, self.env = task, environments[f"{task}-v3-goal-observable"](seed=0)
        self.env.seeded_rand_vec = True
        model = self.env.model
        model.vis.quality.offsamples = model.vis.quality.shadowsize = 0
        model.vis.global_.offwidth, model.vis.global_.offheight = WIDTH, HEIGHT
        self.renderer = mujoco.Renderer(model, HEIGHT, WIDTH)
        for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self.renderer.scene.flags[flag] = 0
        self.renderer._mjr_context.readDepthMap = mujoco.mjtDepthMap.mjDEPTH_ZERONEAR
        direction, self.camera = CAMERA_TARGET - CAMERA_POSITION, mujoco.MjvCamera()
        self.camera.lookat, self.camera.distance = CAMERA_TARGET, np.linalg.norm(direction)
        self.camera.azimuth = np.degrees(np.arctan2(direction[1], direction[0]))
        self.camera.elevation = np.degrees(np.arcsin(direction[2] / np.linalg.norm(direction)))


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # the experts warn that their actions will be clipped
    pipe, server = Connection(int(sys.argv[1])), MetaWorldServer()
    with suppress(EOFError, ConnectionError):  # the client has exited
        while True:
            method, *arguments = pipe.recv()
            pipe.send(getattr(server, method)(*arguments))
    server.close_renderer()
