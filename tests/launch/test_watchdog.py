"""A TPU that has lost its launcher does not stay on the bill."""

import os
import signal

import pytest

from tests.launch.world import LOGGED_OUT, TPU, TRAIN

pytestmark = pytest.mark.slow


def start_run(world, *options, **script):
    launcher = world.start(*TPU, *options, *TRAIN, **{"runs": ["wait"], **script})
    world.wait_for(lambda: world.has("waiting.0"))
    return launcher, world.vms()[0] / "state"


def wait_for_deletion(world, *marks):
    """Time passes for the watchdog, as far as these files tell."""

    def is_deleted():
        world.backdate(*marks)
        return not world.cloud()["resources"]

    world.wait_for(is_deleted)
    assert world.cloud()["deleted_by"] == "watchdog"


def test_a_killed_launcher_leaves_a_tpu_that_blocks_a_second_launch_and_deletes_itself_after_the_run(world):
    launcher, state = start_run(world)
    launcher.kill()

    second = world.launch(*TPU, *TRAIN)
    assert (second.returncode, len(world.calls("create")), world.calls("delete")) == (2, 1, [])
    assert world.calls("create")[0][0] in second.stderr

    world.backdate(state / "seen", state / "busy")
    world.wait_for(lambda: (state / "busy").stat().st_mtime > 0)
    assert world.cloud()["resources"]

    os.kill(world.starts()[0]["pid"], signal.SIGTERM)
    wait_for_deletion(world, state / "seen", state / "busy")
    assert world.has("saved.0")


def test_a_run_that_hangs_does_not_keep_it(world):
    launcher, state = start_run(world, runs=["hang"])
    launcher.kill()
    wait_for_deletion(world, state / "seen", state / "busy", state / "step/progress")


def test_it_needs_no_upload_survives_a_reboot_and_leaves_room_for_the_users_script(world):
    theirs = world.put("theirs.sh", "#!/bin/bash\necho boot >>$WORLD/hits")
    extra = f"--extra=--metadata-from-file=startup-script={theirs}"
    launcher = world.start(*TPU, extra, *TRAIN, lives=[{"states": ["PROVISIONING"]}])
    world.wait_for(lambda: world.calls("describe"))
    launcher.kill()
    [vm] = world.vms()
    world.wait_for((vm / "state/watchdog.pid").exists)
    world.reboot(vm)
    assert (world.hits("boot"), (vm / "siglip").exists()) == (2, False)
    wait_for_deletion(world, vm / "state/busy")


def test_max_hours_saves_and_deletes_without_a_launcher(world):
    launcher, state = start_run(world, "--max-hours=1")
    launcher.kill()
    world.backdate(state / "first-boot", seconds=3610)
    world.wait_for(lambda: world.has("saved.0"))
    assert world.cloud()["resources"]
    wait_for_deletion(world, state / "first-boot")


def test_a_login_that_stays_expired_ends_the_launcher_with_the_reason_and_leaves_the_run_alone(world):
    launcher, state = start_run(world, "--outage-hours=0.00005")
    world.put("outage", LOGGED_OUT)
    result = world.finish(launcher)
    assert result.returncode == 1 and "login has expired; run `gcloud auth login`. Giving up" in result.stderr
    assert not (state / "step/status").exists()
    wait_for_deletion(world, state / "seen", state / "busy", state / "step/progress")


def test_a_tpu_that_deleted_itself_during_an_outage_is_replaced_afterwards(world):
    launcher, _ = start_run(world, "--idle-minutes=0.05", runs=["wait", 0])
    outage = world.put("outage", LOGGED_OUT)
    os.kill(world.starts()[0]["pid"], signal.SIGKILL)
    world.wait_for(lambda: not world.cloud()["resources"] and world.hits("outage"))
    outage.unlink()
    assert (world.finish(launcher).returncode, len(world.calls("create"))) == (0, 2)
