"""The waypoint policy's training and servo, as used for the table of five tasks."""

from perception.datasets.feature_cache import FeatureJob, cache_features
from perception.policies.language.config import LanguageConfig
from perception.policies.language.sentence_encoder import SentenceEncoder
from perception.policies.waypoint.training.examples import filter_usable_examples, make_example
from perception.policies.waypoint.training.train import fit_network, make_policy_config
from perception.training.config import open_training_run
from perception.vision.backbone import load_backbone
from perception.vision.config import MemoryConfig

_AUGMENTED_COPIES = 4


def train_waypoint_policy(episodes, train_config, output_directory):
    """Unlike `perception train policy`, this uses every episode for training."""
    (vit, encoder), memory = load_backbone(train_config.encoder), MemoryConfig()
    settings = encoder, memory, vit.channels, 2 * memory.step, _AUGMENTED_COPIES
    features = [cache_features(FeatureJob(x, *settings)) for x in episodes]
    examples = filter_usable_examples([make_example(x, x.instruction) for x in features])
    language = SentenceEncoder(LanguageConfig()).config
    config = make_policy_config(
        examples, [], language, encoder=encoder, channels=vit.channels, memory=memory
    )
    paths = [x.features.path for x in examples]
    with open_training_run(train_config, output_directory, paths, None) as (trainer, summary):
        summary["waypoints"] = list(examples[0].demonstration.kinds)
        fit_network(config, examples, trainer, train_config.steps).save(output_directory)


def compute_servo_displacement(chunk, state):
    """This policy predicts measured motion, so the setpoint moves at the predicted velocity."""
    return (chunk.poses[1, :3, 3] - state.position) / 2
