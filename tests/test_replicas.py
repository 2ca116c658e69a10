"""Several servers of one environment."""

import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import recipes
from recipes import vouchrl

from vouchrl import Fault
from vouchrl.gym import replicas
from vouchrl.gym.client import Endpoint
from vouchrl.gym.replicas import MovingSession, Replicas


def of(server, *paths):
    return Replicas([Endpoint(f"{server}/{path}", timeout=5) for path in paths], 64)


def admitted(servers, wanted):
    with ThreadPoolExecutor(16) as pool:
        sessions = servers.admit(pool, wanted)
    for session in sessions:
        session.close()
    return Counter(str(session.endpoint).rpartition("/")[2] for session in sessions)


@pytest.fixture
def nowhere():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


def test_sessions_spread_by_capacity(server):
    assert admitted(of(server, "say", "subtle"), 8) == {"say": 4, "subtle": 4}
    assert admitted(of(server, "one", "three", "say"), 12) == {"one": 1, "three": 3, "say": 8}
    assert admitted(of(server, "one", "three"), 12) == {"one": 1, "three": 3}
    both = of(server, "say", "subtle")
    assert admitted(both, 1) + admitted(both, 1) == {"say": 1, "subtle": 1}


@pytest.mark.parametrize(("other", "moves"), [("three", True), ("inverted", False)])
def test_an_episode_moves_only_to_a_server_that_answers_alike(server, other, moves):
    servers = of(server, "say", other)
    first = servers.endpoints[0].open()
    with closing(MovingSession(servers, first)) as session:
        session.reset(seed=5)
        assert session.step({"text": "a"}).reward
        first.close()
        if moves:
            assert session.step({"text": "b"}).observation["text"] == "turn 2"
        else:
            with pytest.raises(Fault):
                session.step({"text": "b"})
    assert servers.live() == servers.endpoints[1:]


def test_a_lost_replica_comes_back_once_it_is_alike(server, monkeypatch):
    def require_alike(endpoint):
        looks.append(endpoint)
        if len(looks) == 1:
            raise Fault("not yet")

    monkeypatch.setattr(replicas, "REST_SECONDS", 0)
    servers, looks = of(server, "say", "subtle"), []
    servers.require_alike = require_alike
    servers.lose(servers.endpoints[1], Fault("gone"))
    deadline = time.monotonic() + 30
    while "subtle" not in admitted(servers, 2):
        assert time.monotonic() < deadline
    assert len(looks) == 2


def test_a_lost_replica_is_tried_at_once_when_the_last_one_fails(server, nowhere):
    servers = Replicas([Endpoint(f"{server}/say"), Endpoint(nowhere)], 64)
    servers.lose(servers.endpoints[0], Fault("restarting"))
    assert admitted(servers, 2) == {"say": 2} and servers.live() == servers.endpoints[:1]


def test_replicas_must_match_and_one_may_be_down(server, nowhere, no_pauses):
    def plan(*urls):
        return vouchrl(
            "train", recipes.write('url = "x"'), "--dry-run", *(w for url in urls for w in ("--gym-url", url))
        )

    code, result, _ = plan(f"{server}/say", f"{server}/inverted")
    assert code == 2 and "its behaviour is different" in result["error"]
    assert "its schema is different" in plan(f"{server}/say", f"{server}/move")[1]["error"]
    code, result, errors = plan(nowhere, f"{server}/say", f"{server}/three")
    assert (code, result["env"]["url"], len(result["env"]["replicas"])) == (0, f"{server}/say", 3) and nowhere in errors
    assert plan(nowhere, f"{nowhere}/other")[0] == 3
