"""For colcon. pip uses the pyproject.toml at the repository's root."""

import os
import sys
from pathlib import Path
from xml.etree import ElementTree

from setuptools import find_packages, setup

from perception.errors import PerceptionError
from perception.nodes.compatibility import check_ros_distribution
from perception.nodes.options import EXECUTABLE_SUFFIX, NODES, STACK

# Humble's Python 3.10 would install the package, and then fail to import it.
try:
    check_ros_distribution()
except PerceptionError as error:
    sys.exit(str(error))

shared = [
    (f"share/perception/{directory}", [str(Path(directory, name)) for name in names])
    for top in ("launch", "models")
    for directory, _, names in os.walk(top)
    if "__pycache__" not in directory
]
node_executables = [
    f"{name}{EXECUTABLE_SUFFIX} = perception.cli.main:run_node_executable"
    for name in (STACK, *NODES)
]

setup(
    name="perception",
    version=ElementTree.parse("package.xml").findtext("version"),
    packages=find_packages(include=["perception*"]),
    package_data={"perception": ["py.typed", "evaluation/*.html"]},
    data_files=[
        ("share/ament_index/resource_index/packages", ["resource/perception"]),
        ("share/perception", ["package.xml"]),
        *shared,
    ],
    extras_require={"test": ["pytest"]},
    entry_points={"console_scripts": ["perception = perception.cli.main:main", *node_executables]},
)
