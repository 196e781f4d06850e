"""Task layouts, expert waypoints and success conditions."""

from perception.errors import PerceptionError
from perception.sim.tasks.base import Task
from perception.sim.tasks.cup import PourTask, UprightTask
from perception.sim.tasks.door import DoorTask
from perception.sim.tasks.drawer import DrawerTask
from perception.sim.tasks.goal_image import GoalPlaceTask, GoalPushTask, GoalReachTask
from perception.sim.tasks.insert import InsertTask
from perception.sim.tasks.loading import load_task_class
from perception.sim.tasks.play import PlayTask
from perception.sim.tasks.stack import DisturbedStackTask, StackTask
from perception.sim.tasks.tray import (
    ClearTask,
    OrderTask,
    PenTask,
    PlaceSmallTask,
    PlaceTask,
    RecallTask,
    SortTask,
)
from perception.sim.tasks.wipe import WipeTask

TASKS: dict[str, type[Task]] = {
    "place": PlaceTask,
    "place-small": PlaceSmallTask,
    "stack": StackTask,
    "sort": SortTask,
    "order": OrderTask,
    "recall": RecallTask,
    "drawer": DrawerTask,
    "disturbed": DisturbedStackTask,
    "wipe": WipeTask,
    "pour": PourTask,
    "door": DoorTask,
    "clear": ClearTask,
    "pen": PenTask,
    "insert": InsertTask,
    "upright": UprightTask,
    "goal-reach": GoalReachTask,
    "goal-place": GoalPlaceTask,
    "goal-push": GoalPushTask,
    "play": PlayTask,
}


def get_task(name: str) -> type[Task]:
    """Return the built-in task `name`, or import a `module:Class`."""
    if name in TASKS:
        return TASKS[name]
    if ":" in name:
        return load_task_class(name)
    raise PerceptionError(
        f"There is no task {name!r}. The tasks are {', '.join(TASKS)}, "
        "or module:Class for your own."
    )
