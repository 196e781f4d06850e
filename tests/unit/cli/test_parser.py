import subprocess
import sys


def test_build_parser_imports_no_heavy_package():
    code = "import sys; from perception.cli.main import build_parser as b; b(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "perception.cli.commands.train" in loaded
    assert not {"numpy", "torch", "pydantic", "rclpy"} & set(loaded)
