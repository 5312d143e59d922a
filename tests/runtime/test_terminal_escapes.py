import os

import gymnasium as gym
import pytest

import nbrollout as nbr
from nbrollout.display.markup import for_terminal

HOSTILE = "\x1b[2J\x1b]0;title\x07\x1bPq\x1b\\\x9b2J\b\u202etext"
SHOWN = r"\x1b[2J\x1b]0;title\x07\x1bPq\x1b\\x9b2J\x08\u202etext"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (HOSTILE, SHOWN),
        ("a\tb\r\né → 日本", "a\tb\né → 日本"),
        ("\x1b[1;31mred\x1b[0m", "\x1b[1;31mred\x1b[0m"),
        ("\x1b[38;5;8mgrey", "\x1b[38;5;8mgrey\x1b[0m"),
        ("\x1b[1;8mhidden", r"\x1b[1;8mhidden"),
        ("\x1b[>4;2m\rover\x1b", r"\x1b[>4;2m\rover\x1b"),
    ],
)
def test_controls_are_spelled_out_and_colours_stay(text, shown):
    assert for_terminal(text) == shown == for_terminal(shown)


class Loud(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))

    def speak(self):
        print(HOSTILE)

    def fail(self):
        raise ValueError(HOSTILE)


def write_natively_and_die():
    os.write(2, f"{HOSTILE}\n".encode())
    os._exit(3)


def test_what_an_env_prints_or_raises_is_shown_as_text(capsys):
    with nbr.RolloutPool(Loud, num_envs=1) as pool:
        pool.call("speak")
        assert capsys.readouterr().out == f"[worker 0] {SHOWN}\n"
        with pytest.raises(nbr.WorkerError) as caught:
            pool.call("fail")
    assert f"ValueError: {SHOWN}" in str(caught.value)
    assert caught.value.__cause__.args == (HOSTILE,)


def test_native_output_and_last_lines_are_shown_as_text(capsys):
    with nbr.Executor(1) as executor:
        error = executor.submit(write_natively_and_die).exception()
    assert isinstance(error, nbr.WorkerDied)
    assert f"  {SHOWN}\n" in str(error)
    assert capsys.readouterr().out == f"[worker 0] {SHOWN}\n"
