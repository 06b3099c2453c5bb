import shlex
import signal

import pytest

from launch.job import NEVER_RESTART, verdict
from tests.launch.world import TPU, TRAIN


def test_a_run_waits_installs_runs_on_every_host_and_deletes_only_its_own_tpu(world):
    life = {"states": ["WAITING_FOR_RESOURCES", "offline", "PROVISIONING", "ACTIVE"], "faults": ["drops_at_start"]}
    options = "--spot", "--service-account=sa@p", "--extra=--network=my net"
    result = world.launch(*TPU, *options, *TRAIN, *world.awkward, lives=[life], workers=2, others=["siglip-theirs"])

    assert result.returncode == 0
    [create] = world.calls("create")
    assert {"--accelerator-type=v5litepod-16", "--runtime-version=v2-alpha-tpuv5-lite"} < set(create)
    assert {"--spot", "--service-account=sa@p", "--network=my net"} < set(create)
    assert "-c constraints.txt . jax[tpu]" in (world.folder / "installs").read_text()
    for worker in (0, 1):
        [start] = world.starts(worker)  # Once, though the dropped connection made the launcher start it twice.
        assert start["arguments"] == [*TRAIN[1:], *world.awkward, "--cluster", "tpu"]
        assert start["readme"] == "edited"
        assert {"new.py", "secret.key", "removed.py", ".git/HEAD"} & set(start["files"]) == {"new.py"}
        assert result.stderr.count(f"step 1 on worker {worker}") == 1
    assert result.stderr.count("last words") == 2
    assert [call[0] for call in world.calls("delete")] == [create[0]]
    assert list(world.cloud()["resources"]) == ["siglip-theirs"]


def test_preemption_resumes_on_a_new_tpu_and_spends_no_restart(world):
    result = world.launch(*TPU, "--max-restarts=0", *TRAIN, lives=[{"then": "SUSPENDED"}, {}], runs=["preempt", 143, 0])
    assert result.returncode == 0
    assert len(world.starts()) == 3
    verbs = [call[0] for call in world.cloud()["calls"] if call[0] in ("create", "delete")]
    assert verbs == ["create", "delete", "create", "delete"]


def test_divergence_is_final_though_a_peer_crashes(world):
    result = world.launch(*TPU, *TRAIN, runs=[[134, 3]], workers=2)
    assert (result.returncode, len(world.starts()), world.cloud()["resources"]) == (3, 1, {})


@pytest.mark.parametrize(
    ("statuses", "joint", "final"),
    [([134, 2], 2, True), ([143, 3], 3, True), ([137, 143], 143, False), ([0, 1], 1, False)],
)
def test_a_stated_cause_outranks_a_crash(statuses, joint, final):
    assert (verdict(statuses), verdict(statuses) in NEVER_RESTART) == (joint, final)


def test_crashes_restart_on_the_same_tpu_a_bounded_number_of_times(world):
    result = world.launch(*TPU, "--max-restarts=1", *TRAIN, runs=[134])
    assert (result.returncode, len(world.starts()), len(world.calls("create"))) == (134, 2, 1)
    assert not world.cloud()["resources"]


def test_a_host_that_outlives_its_peer_is_killed_before_the_restart(world):
    result = world.launch(*TPU, *TRAIN, runs=[[0, "hang"], 0], workers=2)
    assert (result.returncode, len(world.starts(1))) == (0, 2)
    assert not world.starts(1)[1]["chips_were_busy"]


def test_a_failed_install_is_shown_and_starts_no_run(world):
    (world.folder / "no-index").touch()
    result = world.launch(*TPU, "--max-restarts=0", *TRAIN)
    assert (result.returncode, world.starts(), world.cloud()["resources"]) == (1, [], {})
    assert "the index is down" in result.stderr


@pytest.mark.parametrize(
    ("life", "status", "requests", "message"),
    [
        ({"states": ["FAILED"], "error": {"code": 2, "message": "odd"}}, 1, 2, "odd"),
        ({"states": ["FAILED"], "error": {"code": 3, "message": "no such image"}}, 2, 1, "no such image"),
        ({"refused": "RESOURCE_EXHAUSTED: quota exceeded"}, 2, 1, "quota exceeded"),
        ({"states": ["SUSPENDING"], "initiator": "USER"}, 1, 1, "not by this launcher"),
        ({"states": ["garbled"], "undeletable": 1}, 1, 1, "Traceback"),  # The launcher itself crashes.
    ],
)
def test_nothing_is_left_when_no_tpu_comes(world, life, status, requests, message):
    result = world.launch(*TPU, "--max-restarts=1", *TRAIN, lives=[life])
    assert (result.returncode, len(world.calls("create")), world.cloud()["resources"]) == (status, requests, {})
    assert message in result.stderr


def test_an_unreachable_tpu_is_given_up(world):
    result = world.launch(*TPU, "--max-restarts=0", *TRAIN, lives=[{"faults": ["unreachable"]}])
    assert (result.returncode, world.cloud()["resources"]) == (1, {})
    assert "connection timed out" in result.stderr


def test_ctrl_c_saves_and_then_deletes(world):
    launcher = world.start(*TPU, *TRAIN, runs=["wait"])
    world.wait_for(lambda: world.has("waiting.0"))
    launcher.send_signal(signal.SIGINT)
    assert world.finish(launcher).returncode == 130
    assert world.has("saved.0")
    assert not world.cloud()["resources"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_withdraws_a_waiting_request_even_with_the_terminal_gone(world, number):
    launcher = world.start(*TPU, *TRAIN, lives=[{"states": ["WAITING_FOR_RESOURCES"]}])
    world.wait_for(lambda: world.calls("describe"))
    launcher.stderr.close()
    launcher.send_signal(number)
    assert launcher.wait(30) != 0
    assert not world.cloud()["resources"]


def test_a_sweep_is_shared_among_multislice_jobs(world):
    result = world.launch(*TPU, "--topology=2xv6e-8", "--jobs=2", "--", "sweep", "grid", "--workdir=gs://bucket/grid")
    assert result.returncode == 0
    assert sorted(start["arguments"][-3] for start in world.starts()) == ["0/2", "0/2", "1/2", "1/2"]
    assert all("--node-count=2" in call for call in world.calls("create"))
    assert not world.cloud()["resources"]


def test_a_dry_run_prints_commands_that_can_be_pasted_and_calls_nothing(world):
    result = world.launch(*TPU, "--dry-run", *TRAIN, world.awkward[0])
    commands = [shlex.split(line) for line in result.stdout.splitlines()]
    assert (commands[0][4], commands[-1][4]) == ("create", "delete")
    [start] = [word for command in commands for word in command if "start run-1" in word]
    assert shlex.split(start)[-3] == world.awkward[0]
    assert (result.returncode, world.cloud()["calls"]) == (0, [])
