import io

from rich.console import Console

from tensorbroker_workers import progress
from tensorbroker_workers.coordination import Tally, Totals
from tensorbroker_workers.progress import Point


def shown(terminal):
    console = Console(file=io.StringIO(), force_terminal=terminal, width=60, _environ={"TERM": "xterm"})
    with progress.display("apex on Maze-v0", Point(), console) as show:
        for second in range(1, 11):
            show(Point(second, 1000 * second, 10 * second, 12.5, None, {"loss": 0.25}), [1.0, 5.0, 9.0])
    return console.file.getvalue()


def test_a_pipe_gets_a_plain_line_every_few_seconds():
    assert shown(terminal=False).splitlines() == [
        "apex on Maze-v0",
        "seconds 5  env_steps 5,000 (1,000/s)  updates 50 (10.0/s)  actor_return 12.5  loss 0.25",
        "seconds 10  env_steps 10,000 (1,000/s)  updates 100 (10.0/s)  actor_return 12.5  loss 0.25",
    ]


def test_a_terminal_gets_a_panel_that_is_redrawn():
    output = shown(terminal=True)
    assert output.count("apex on Maze-v0") >= 10
    assert "\x1b[2K" in output  # erase the line
    assert "▁▅█" in output


def test_the_tally_counts_each_step_once_as_actors_and_brokers_come_and_go():
    tally = Tally({"old": Totals(steps=500)})
    tally.update({"old": Totals(steps=510), "new": Totals(steps=7)})
    tally.update({})
    tally.update({"new": Totals(steps=9)})
    assert tally.steps == 19


def test_the_actors_return_forgets_all_but_recent_episodes():
    tally = Tally({})
    assert tally.mean_return is None
    tally.update({"a": Totals(episodes=50, returns=50.0)})
    tally.update({"a": Totals(episodes=100, returns=200.0)})
    assert tally.mean_return == 2
    tally.update({"a": Totals(episodes=150, returns=450.0)})
    assert tally.mean_return == 4
