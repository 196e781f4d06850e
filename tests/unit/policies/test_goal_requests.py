import pytest

from perception.errors import InputError
from perception.policies.goal_requests import MAX_RATE, GoalRequestValidator
from perception.ros_io.messages import STRING, build_message, pack_message


def build_goal_list_message(text):
    return pack_message("/perception/goals", build_message(STRING, text), 0)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (
            build_goal_list_message("a")._replace(
                data=build_goal_list_message("cafe").data.replace(b"e", b"\xe9")
            ),
            "utf-8",
        ),
        (build_goal_list_message("a")._replace(data=b"\x00\x01"), "damaged"),
        (build_goal_list_message("x" * 3_000_000), "the limit is 32768"),
        (build_goal_list_message("a\n" * 65), "65 goals; the limit is 64"),
    ],
    ids=["Latin-1", "truncated", "3 MB", "too many goals"],
)
def test_parse_list_rejects_malformed_list_and_accepts_next(message, expected):
    validator = GoalRequestValidator()
    with pytest.raises(InputError, match=expected) as error_info:
        validator.parse_list(message, 0.0)
    assert len(str(error_info.value)) < 300
    assert validator.parse_list(build_goal_list_message(" café \n\nb@1.5\n"), 0.1) == [
        "café",
        "b@1.5",
    ]


def test_parse_list_rejects_requests_while_rate_is_exceeded():
    validator = GoalRequestValidator()
    for index in range(MAX_RATE):
        validator.parse_list(build_goal_list_message("a"), index / 170)
    for index in range(MAX_RATE, 500):
        with pytest.raises(InputError, match="times a second"):
            validator.parse_list(build_goal_list_message("a"), index / 170)
    assert validator.parse_list(build_goal_list_message("a"), 4.0) == ["a"]


def test_parse_list_ignores_periodic_repeats():
    validator = GoalRequestValidator()
    results = [validator.parse_list(build_goal_list_message("a"), time) for time in (*range(8), 20)]
    assert results == [["a"], *[None] * 7, ["a"]]
    assert validator.parse_list(build_goal_list_message(""), 20.5) == []
