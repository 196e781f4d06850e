import pytest

from perception.cli.main import build_parser


@pytest.mark.parametrize("command", ["record", "replay", "eval"])
def test_parser_rejects_latin_1_instruction(command, capsys):
    text = "café".encode("latin-1").decode(errors="surrogateescape")
    with pytest.raises(SystemExit):
        build_parser().parse_args([command, "--instruction", text])
    assert "--instruction: the instruction is not valid UTF-8" in capsys.readouterr().err


def test_record_instruction_defaults_to_empty():
    arguments = build_parser().parse_args(["record", "--rig", "rig.yaml", "--out", "bags"])
    assert arguments.instruction == ""
