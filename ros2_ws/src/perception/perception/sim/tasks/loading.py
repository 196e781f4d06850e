"""Imports a user's task from its `module:Class` name."""

import importlib
import inspect
import sys
import traceback
from pathlib import Path
from types import ModuleType

from perception.errors import PerceptionError
from perception.sim.tasks.base import Task


def load_task_class(name: str) -> type[Task]:
    """The module is searched for on `sys.path`, and then in the working directory."""
    module_name, _, class_name = name.partition(":")
    is_dotted_name = all(part.isidentifier() for part in (*module_name.split("."), class_name))
    if not is_dotted_name or module_name.endswith(".py"):
        raise PerceptionError(
            f"The task {name!r} is not of the form module:Class. For the class Lift in "
            "my_tasks/lift.py, write my_tasks.lift:Lift."
        )
    module = _import_module(module_name)
    task_classes = {
        key: value
        for key, value in vars(module).items()
        if inspect.isclass(value) and issubclass(value, Task) and value is not Task
    }
    if class_name not in task_classes:
        raise PerceptionError(
            f"{module!r} has no subclass of perception.sim.tasks.base.Task named {class_name!r}. "
            f"It has {', '.join(task_classes) or 'none'}."
        )
    if missing_methods := sorted(task_classes[class_name].__abstractmethods__):
        raise PerceptionError(f"The task {name} must implement {', '.join(missing_methods)}.")
    return task_classes[class_name]


def _import_module(name: str) -> ModuleType:
    sys.path.append(directory := str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except Exception as error:  # the user's module may raise anything
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise PerceptionError(
                f"The task module {name!r} is neither in {directory} nor on PYTHONPATH."
            ) from error
        frame = traceback.extract_tb(error.__traceback__)[-1]
        location = "" if isinstance(error, SyntaxError) else f" ({frame.filename}:{frame.lineno})"
        raise PerceptionError(
            f"Importing the task module {name!r} raised {type(error).__name__}: {error}{location}"
        ) from error
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(directory)]
