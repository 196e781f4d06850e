"""The ablation variants, by row label."""

from benchmarks.ablations.baseline import BaselineVariant
from benchmarks.ablations.direct import DirectActionVariant
from benchmarks.ablations.geometry import (
    MovedCameraVariant,
    PatchMeanVariant,
    RandomBaseFrameVariant,
    TablePlaneVariant,
)
from benchmarks.ablations.memory import FirstFrameVariant, NoMemoryVariant, StridedMemoryVariant

BASELINE = "The whole policy"
VARIANTS = {
    BASELINE: BaselineVariant(),
    "No 3D": TablePlaneVariant(),
    "Patch-mean 3D": PatchMeanVariant(),
    "No waypoints": DirectActionVariant(),
    "No memory": NoMemoryVariant(),
    "The last five frames": StridedMemoryVariant(1),
    "Five frames, 2 s apart": StridedMemoryVariant(20),
    **{
        f"Base frame turned by up to {degrees}°": RandomBaseFrameVariant(degrees)
        for degrees in (15, 30, 90)
    },
    "Camera moved in mid-episode": MovedCameraVariant(),
    "The first frame only": FirstFrameVariant(),
}
