"""A folder that plays the cloud, and a PATH on which every cluster tool is a stand-in."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
# PATH holds these and the stand-ins and nothing else, so a real gcloud, xpk or sbatch cannot be reached.
TOOLS = "awk bash cat chmod cp date dirname flock git gzip ln mkdir mv rm setsid sleep tar timeout touch true wc"
# pytest may itself have been started with these signals ignored. A preexec_fn is not safe beside JAX's threads.
WITH_DEFAULT_SIGNALS = """
import os, signal, sys
for number in (signal.SIGINT, signal.SIGHUP):
    signal.signal(number, signal.SIG_DFL)
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""
SHELL_STAND_INS = {
    "scontrol": '[[ $1 == requeue ]] && touch "$WORLD/requeue.$2"',
    "ssh-add": '[[ -e $WORLD/agent ]] && echo "$(<"$WORLD/agent")"',
    "ssh-keygen": '[[ -e ${!#} && ($1 == -lf || $(<"${!#}") != locked) ]] && echo "3072 SHA256:ours (RSA)"',
    "pip": 'echo "$*" >>"$WORLD/installs"',
    "python3": 'mkdir -p .uv/bin && cp "$PATH/uv" .uv/bin/',
    "uv": """echo "$*" >>"$WORLD/installs"
        if [[ -e $WORLD/no-index ]]; then echo "the index is down"; exit 2; fi
        mkdir -p .venv/bin && cp "$PATH/siglip" .venv/bin/""",
}
TPU = ("tpu", "--project=p", "--zone=z", "--topology=v5e-16", "--poll-seconds=0.01")
TRAIN = ("--", "train", "siglip_b16", "--workdir", "gs://bucket/runs/b16")
LOGGED_OUT = """ERROR: (gcloud) There was a problem refreshing your current auth tokens: Reauthentication failed.
Please run:

  $ gcloud auth login
"""
API_DOWN = "ERROR: (gcloud) UNAVAILABLE: The service is currently unavailable."


def install_stand_ins(folder):
    for tool in TOOLS.split():
        (folder / tool).symlink_to(shutil.which(tool))
    texts = {path.stem: f"#!{sys.executable} -IS\n{path.read_text()}" for path in (HERE / "stand_ins").glob("*.py")}
    texts |= {path.stem: path.read_text() for path in (HERE / "stand_ins").glob("*.sh")}
    texts |= {name: f"#!/bin/bash\n{body}\n" for name, body in SHELL_STAND_INS.items()}
    for name, text in texts.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    return folder


class World:
    """What the stand-ins are told to do, and what they saw."""

    awkward = (
        "--config.data.train=gs://b/my shards/{00000..01023}.tar#caption=text,weight=2::gs://b/*.tar",
        """--config.note=it's "so"  $HOME $$ $(true) `true` \\n; & 100% \u00e9\nsecond line""",
        "",
    )

    def __init__(self, folder, programs, checkout):
        self.folder, self.checkout, self.processes = folder, checkout, []
        self.environment = {"PATH": str(programs), "WORLD": str(folder), "HOME": str(folder), "TMPDIR": str(folder)}

    def start(self, *arguments, **script):
        (self.folder / "script.json").write_text(json.dumps(script))
        process = subprocess.Popen(
            [sys.executable, "-S", "-c", WITH_DEFAULT_SIGNALS, "-S", "-m", "launch", *arguments],
            cwd=self.checkout,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
        )
        self.processes.append(process)
        return process

    def finish(self, process):
        out, err = process.communicate(timeout=60)
        print(err)
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def launch(self, *arguments, **script):
        return self.finish(self.start(*arguments, **script))

    def records(self, name):
        path = self.folder / f"{name}.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def starts(self, worker=0):
        return self.records(f"siglip.{worker}")

    def has(self, name):
        return (self.folder / name).exists()

    def put(self, name, text=""):
        """All at once, since a stand-in may be reading."""
        (self.folder / "new").write_text(text)
        return (self.folder / "new").replace(self.folder / name)

    def hits(self, fault):
        return (self.folder / "hits").read_text().split().count(fault) if self.has("hits") else 0

    def vms(self):
        return sorted(self.folder.glob("vms/*"))

    def reboot(self, vm):
        subprocess.run(["boot", vm], env=self.environment, check=True)

    def cloud(self):
        path = self.folder / "cloud.json"
        return json.loads(path.read_text()) if path.exists() else {"resources": {}, "calls": []}

    def calls(self, verb):
        return [call[1:] for call in self.cloud()["calls"] if call[0] == verb]

    def wait_for(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def wait_for_polls(self, count):
        before = len(self.calls("describe"))
        self.wait_for(lambda: len(self.calls("describe")) >= before + count)

    def backdate(self, *paths, seconds=None):
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                os.utime(path, (0, 0 if seconds is None else time.time() - seconds))

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
        for group in self.folder.glob("vms/*/siglip/.steps/*/group"):
            with contextlib.suppress(ProcessLookupError, FileNotFoundError, ValueError):
                if not group.with_name("status").exists():
                    os.killpg(int(group.read_text()), signal.SIGKILL)
        # A watchdog ends when its VM's disk is gone.
        for state in self.folder.glob("vms/*/state"):
            with contextlib.suppress(FileNotFoundError):
                state.rename(state.with_name("state.off"))
