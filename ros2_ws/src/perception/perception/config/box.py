"""An axis-aligned box in the rig file."""

from typing import Self

from pydantic import model_validator

from perception.config.parsing import ConfigSection


class Box(ConfigSection):
    min: tuple[float, float, float]
    max: tuple[float, float, float]

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if any(low >= high for low, high in zip(self.min, self.max, strict=True)):
            raise ValueError("each number in min must be below the one in max")
        if max(map(abs, self.min + self.max)) > 3:
            raise ValueError("this reaches past 3 m; give it in metres")
        return self
