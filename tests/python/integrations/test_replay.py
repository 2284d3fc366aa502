"""A step is replayed only where that gives what its Python would."""

import itertools
import weakref

import pytest
import torch
from fly_torch._integrations.generation import replay
from support.captures import capture_on_cpu
from torch import nn

TOKENS = 6


def steps(function, experience=None):
    """Checks each token against a plain call. Gives the replayer, and how often Python ran."""
    replayer = replay.Replayer(torch.device("cpu"), experience or replay.Experience(), None)
    x, calls, results, expected = torch.zeros(4), [], [], []
    for token in range(TOKENS):
        x.normal_()

        def work(recorder, token=token):
            calls.append(token)
            return function(x, token, recorder)

        results.append(replayer.run(work))
        expected.append(function(x.clone(), token, None))
    torch.testing.assert_close(results, expected, atol=0, rtol=0)
    return replayer, len(calls)


def as_graph(function, recorder, *args):
    if recorder is None:
        return function(*args)
    with recorder.paused():
        return recorder.run_graph(function, args)


@pytest.mark.parametrize("captures", [False, True])
def test_python_runs_for_two_tokens_and_later_for_one(captures, monkeypatch):
    replays = capture_on_cpu(monkeypatch) if captures else []
    experience, join = replay.Experience(), lambda a: [a.flip(0)]

    def function(x, _, recorder):
        return as_graph(join, recorder, x.exp())[0] * torch.tensor(2.0).add_(x[0])

    assert [steps(function, experience)[1] for _ in range(2)] == [2, 1]
    assert replays == [TOKENS - 2, TOKENS - 1] * captures


def test_nested_results_and_autocast():
    def function(x, *_):
        low, high = x.chunk(2)
        with torch.autocast("cpu", enabled=False):
            exact = x[None] @ x[:, None]
        return {
            "a": (torch.cat([high, low])[x.argsort()], None),
            "b": [exact, x[None] @ x[:, None]],
        }

    with torch.autocast("cpu"):
        assert steps(function)[1] == 2


def test_a_first_token_may_differ():
    table = []

    def function(x, *_):
        table[:] = table or [torch.arange(4)]
        return x * table[0]

    assert steps(function)[1] == 3


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, *_: x + 1 if x[0] > 0 else -x, "values on the host"),
        (lambda x, *_: x[x > 0], "values on the host"),
        (lambda x, *_: x.nonzero(), "values on the host"),
        (lambda x, *_: x * (x.tolist()[0] > 2), "by tolist"),
        (lambda x, *_: torch.from_numpy(x.numpy() * 2), "by numpy"),
        (lambda x, *_: torch.empty(4).copy_(x), "may be no op"),
        (lambda x, token, _: x * token, "change with each token"),
        (lambda x, token, _: x * torch.tensor(token), "change with each token"),
        (lambda x, token, _: x.sin() if token % 2 else x.cos(), "change with each token"),
        (lambda x, *_: torch.from_dlpack(torch.to_dlpack(x + 1)) * 2, "change with each token"),
    ],
)
def test_what_a_replay_would_get_wrong_is_not_replayed(function, reason):
    replayer, calls = steps(function)
    assert reason in replayer.obstacle
    assert calls == TOKENS


def test_only_a_capture_minds_a_graph_that_reads_a_value(monkeypatch):
    def graph(x):
        return [x * x[0].item()]

    def function(x, _, recorder):
        return as_graph(graph, recorder, x)

    assert steps(function)[1] == 2
    replays = capture_on_cpu(monkeypatch)
    assert "values on the host" in steps(function)[0].obstacle
    assert not replays


def test_a_failed_capture_leaves_the_tape_and_is_not_tried_again(monkeypatch):
    capture_on_cpu(monkeypatch)
    attempts, experience = itertools.count(), replay.Experience()

    def fail(*_, **__):
        raise RuntimeError(f"attempt {next(attempts)}\nadvice")

    monkeypatch.setattr(torch.cuda, "graph", fail)
    assert [steps(lambda x, *_: x.exp(), experience)[1] for _ in range(2)] == [2, 1]
    assert experience.capture_failure == "attempt 0"


def test_a_tape_frees_what_no_later_call_reads():
    earlier, alive = [], []

    def graph(x):
        alive.append(sum(each() is not None for each in earlier))
        earlier.append(weakref.ref(result := x + 1))
        return [result]

    def function(x, _, recorder):
        for _ in range(4):
            (x,) = as_graph(graph, recorder, x)
        return x

    replayer, _ = steps(function)
    earlier.clear()
    replayer.play()
    assert alive[-4:] == [0, 1, 1, 1]


def test_python_that_must_run_is_an_obstacle():
    model = nn.Sequential(nn.ReLU())
    model.register_forward_hook(print)
    assert replay.obstacle_in(model, ()) is None
    with model[0].register_forward_pre_hook(print):
        assert replay.obstacle_in(model, ()) == "0 has hooks"
    with nn.modules.module.register_module_forward_hook(print):
        assert replay.obstacle_in(model, ()) == "all modules have hooks"
    model[0].forward = torch.tanh
    assert "0 has been replaced" in replay.obstacle_in(model, ())
    assert replay.obstacle_in(model, [model[0]]) is None
