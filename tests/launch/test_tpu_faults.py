"""A launch on Cloud TPU outlasts what passes, and ends with a reason on what does not."""

import json
import re
import threading
from types import SimpleNamespace

import pytest

from launch import clock, gcloud
from launch.endings import Stopped
from launch.topology import Tpus
from tests.launch.world import API_DOWN, LOGGED_OUT, TPU, TRAIN

pytestmark = pytest.mark.slow


def test_requests_that_fail_in_passing_spend_no_restart_and_come_ever_more_slowly(world):
    lives = [{"refused": API_DOWN}, {"reply_lost": True}, {"states": ["FAILED"]}, {"then": "SUSPENDED"}]
    lives += [{"refused": "RESOURCE_EXHAUSTED: quota exceeded"}, {}]
    result = world.launch(*TPU, "--max-restarts=0", *TRAIN, lives=lives, runs=["preempt", 0])
    assert (result.returncode, len(world.calls("create")), world.cloud()["resources"]) == (0, 6, {})
    assert re.findall(r"again in (\S+) s", result.stderr) == ["0.01", "0.02", "0.04", "0.01"]


def test_refusals_have_a_limit_and_a_lack_of_capacity_has_none(world):
    lives = [{"refused": "There is no more capacity in the zone"}] * 2 + [{"refused": API_DOWN}]
    result = world.launch(*TPU, "--outage-hours=0.000001", *TRAIN, lives=lives)
    assert (result.returncode, len(world.calls("create"))) == (1, 4)
    assert "Every request was refused" in result.stderr


def test_a_new_checkpoint_resets_the_count_of_restarts(world):
    result = world.launch(*TPU, "--max-restarts=1", *TRAIN, runs=[1, "checkpoint", 1, 0])
    assert (result.returncode, len(world.starts())) == (1, 3)


@pytest.mark.parametrize(
    ("health", "restarts"),
    [
        ({"state": "READY", "health": "UNHEALTHY_MAINTENANCE"}, 0),
        ({"state": "READY", "health": "TIMEOUT"}, 1),
        ({"state": "PREEMPTED"}, 0),
    ],
)
def test_an_unhealthy_node_is_replaced(world, health, restarts):
    launcher = world.start(*TPU, *TRAIN, runs=["hang", 0])
    world.wait_for(lambda: world.has("waiting.0"))
    world.put(world.vms()[0] / "health", json.dumps(health))
    result = world.finish(launcher)
    assert (result.returncode, len(world.calls("create")), result.stderr.count("Restart ")) == (0, 2, restarts)


def test_a_run_that_advances_keeps_a_tpu_that_looks_unhealthy_and_has_an_unreachable_host(world):
    busy = world.put("busy")
    launcher = world.start(*TPU, "--max-restarts=0", *TRAIN, runs=["work"], workers=2)
    world.wait_for(lambda: world.has("waiting.0") and world.has("waiting.1"))
    first = world.vms()[0]
    faults = world.put(first / "unreachable"), world.put(first / "health", '{"state": "READY", "health": "TIMEOUT"}')
    world.wait_for(lambda: min(world.hits("unreachable"), world.hits("health")) > 13)
    for path in (*faults, busy):
        path.unlink()
    assert (world.finish(launcher).returncode, len(world.calls("create"))) == (0, 1)


def test_what_hosts_said_before_a_timeout_is_kept():
    reply = gcloud.call(["/bin/sh", "-c", "echo step 5; echo status >&2; sleep 20"], timeout=0.5)
    assert (reply.ok, reply.out, reply.err.split()[0]) == (False, "step 5\n", "status")


def test_a_run_that_hangs_on_every_host_is_restarted(world):
    launcher = world.start(*TPU, *TRAIN, "--stall-minutes=5", runs=["hang", 0], workers=2)
    world.wait_for(lambda: world.has("waiting.0") and world.has("waiting.1"))
    world.backdate(*(vm / "state/step/progress" for vm in world.vms()), seconds=400)
    result = world.finish(launcher)
    assert (result.returncode, len(world.starts(1)), world.starts(1)[1]["chips_were_busy"]) == (0, 2, False)
    assert "No host has made progress" in result.stderr


def test_one_host_that_advances_is_enough(world):
    busy = world.put("busy")
    launcher = world.start(*TPU, *TRAIN, "--stall-minutes=1", runs=[["work", "hang"], 0], workers=2)
    world.wait_for(lambda: world.has("waiting.0") and world.has("waiting.1"))
    world.backdate(world.vms()[1] / "state/step/progress")
    world.wait_for_polls(3)
    busy.unlink()
    assert "No host has made progress" not in world.finish(launcher).stderr


def test_an_expired_login_is_named_and_the_launch_goes_on_when_it_is_renewed(world):
    busy = world.put("busy")
    launcher = world.start(*TPU, "--max-restarts=0", *TRAIN, runs=["work"])
    world.wait_for(lambda: world.has("waiting.0"))
    outage = world.put("outage", LOGGED_OUT)
    world.wait_for(lambda: world.hits("outage") > 30)
    for path in (outage, busy):
        path.unlink()
    result = world.finish(launcher)
    assert (result.returncode, len(world.starts()), result.stderr.count("login has expired")) == (0, 1, 1)


def test_max_hours_saves_deletes_and_shows_the_bill(world):
    launcher = world.start(*TPU, "--max-hours=1", "--price=1e6", *TRAIN, runs=["wait"])
    world.wait_for(lambda: world.has("waiting.0"))
    world.put(world.vms()[0] / "state/out-of-time")
    result = world.finish(launcher)
    assert (result.returncode, world.has("saved.0"), world.cloud()["resources"]) == (143, True, {})
    assert "--max-hours is used up" in result.stderr
    # 16 chips for some seconds.
    assert 400 < float(re.search(r"used about .* cost ([\d,.]+)\.", result.stderr)[1].replace(",", "")) < 400_000


def test_max_hours_counts_only_the_time_with_a_tpu_and_all_of_it(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(clock, "time", SimpleNamespace(time=lambda: now[0]))
    settings = SimpleNamespace(max_hours=3, topology=Tpus(1, "v4", 64), stop=threading.Event())
    meter = clock.Clock(None, settings)
    for hours in (2, 1):
        now[0] += 10 * 3600
        meter.raise_if_stopped()
        meter.start_billing()
        now[0] += hours * 3600
        meter.stop_billing()
    assert meter.chip_hours == 3 * 32
    with pytest.raises(Stopped, match="--max-hours"):
        meter.raise_if_stopped()


def test_a_tpu_that_could_not_delete_itself_is_pointed_out(world):
    result = world.launch(*TPU, *TRAIN, lives=[{"faults": ["no_role"]}])
    assert result.returncode == 0 and "cannot delete itself" in result.stderr
