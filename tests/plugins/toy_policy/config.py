from perception.policies.config import PolicyConfig


class ToyConfig(PolicyConfig):
    architecture: str = "toy"
    hidden_size: int = 64
