"""A minimal architecture, added as another package would add one. See docs/adding-a-policy.md."""

from perception.policies.factory import Architecture

ARCHITECTURE = Architecture(
    kind="policy",
    config="toy_policy.config:ToyConfig",
    policy="toy_policy.policy:ToyPolicy",
    trainer="toy_policy.train:train_policy",
)
