"""The unmodified policy. Each variant overrides one component."""

from contextlib import nullcontext

from perception.engines.runtime import choose_runtime
from perception.policies.pipeline import create_pipeline
from perception.policies.waypoint.model import WaypointModel
from perception.policies.waypoint.training.train import fit_network


class BaselineVariant:
    needs_training = True  # if False, the variant loads the baseline's weights

    def apply_patches(self):
        """Returns a context manager that is active during training and evaluation."""
        return nullcontext()

    def train(self, config, examples, trainer, steps, output_directory):
        fit_network(config, examples, trainer, steps).save(output_directory)

    def load(self, directory):
        self.stack = create_pipeline(WaypointModel.load(directory), 1, choose_runtime("openvino"))

    def start_episode(self, episode, seed):
        self.episode = episode
        self.stack.reset()
        self.stack.policy.set_instruction(episode.task.instruction)

    def select_action(self, observation):
        chunk = self.stack(observation)
        return None if self.stack.policy.is_latched else chunk
