"""The dense policy's stored model."""

from perception.policies.checkpoint import Model
from perception.policies.dense.config import DenseConfig
from perception.policies.dense.network import DenseNetwork


class DenseModel(Model[DenseConfig, DenseNetwork]):
    config_class, network_class = DenseConfig, DenseNetwork

    def list_generations(self) -> list["DenseModel"]:
        """This model, and then each earlier one that it keeps for other instructions."""
        if not (self.config.base and self.network.base):
            return [self]
        # Only this model's path to a bundled backbone is valid.
        config = self.config.base.model_copy(update={"encoder": self.config.encoder})
        return [self, *DenseModel(config, self.network.base).list_generations()]
