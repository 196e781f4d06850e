"""The `encoder` node: images to features, and the memory bank."""

from perception.nodes.base import NodeStatus
from perception.nodes.forget_service import create_forget_service
from perception.nodes.stage import StageNode
from perception.vision.encoder import ImageEncoder
from perception.vision.tokens import EncodedObservation, PreprocessedObservation


class EncoderNode(StageNode):
    input_type = PreprocessedObservation

    def load(self) -> None:
        self._encoder = ImageEncoder(
            self.config.encoder, self.config.memory, self.camera_count, self.runtime
        )
        self._must_clear_memory = False
        create_forget_service(self, lambda: setattr(self, "_must_clear_memory", True))

    def step(self, prepared: PreprocessedObservation) -> EncodedObservation:
        if self._must_clear_memory:  # here, because only the worker's thread may touch the bank
            self._must_clear_memory = False
            self._encoder.memory_bank.clear()
        return self._encoder(prepared)

    def get_status(self) -> NodeStatus:
        return super().get_status()._replace(message=f"running on {self._encoder.engine.name}")
