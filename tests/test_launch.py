"""The launchers, run against stand-ins for gcloud, kubectl, Slurm and the training command."""

import json
import os
import pathlib
import shlex
import subprocess
import sys
import time

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the hosts' scripts are for Linux")

LAUNCH = pathlib.Path(__file__).parents[1] / "launch"
FLAGS = ["--workdir=gs://b/run", "--prompt=a  'b' \"c\"\n$HOME $(HOME) $$ `d` \\ * é", "", "--"]
RUN = ["-m", "sflm_jax.main", "--distributed", *FLAGS]
OPTIONS = {
    "tpu": "--project=p --zone=z --accelerator=v5litepod-8 --runtime=r --poll-seconds=0.01",
    "gke": "--image=i --accelerator=tpu-v5-lite-podslice --topology=2x4",
    "slurm": "--time=1:00:00 --gpus-per-node=2",
}

# There are two hosts. At its n-th start, host h does what line n of plan.h says.
PYTHON = r"""
[[ $1 == -u ]] && shift
printf '%s\0' "$@" >"$WORLD/arguments.$HOST"
printf %s "${TOKEN-}" >"$WORLD/token.$HOST"
echo >>"$WORLD/starts.$HOST"
outcome=$(sed -n "$(wc -l <"$WORLD/starts.$HOST")p" "$WORLD/plan.$HOST")
case $outcome in
  1) echo "Error: no such corpus." >&2 ;;
  preempted) echo SUSPENDED >"$WORLD/state"; exit 137 ;;
  cancelled) kill -TERM "$BATCH_SHELL"; exit 143 ;;
  trains)
    trap 'mv "$WORLD"/{training,saved}.$HOST; exit 143' TERM
    sleep 20 & touch "$WORLD/training.$HOST"; wait; exit 99 ;;
esac
exit "${outcome:-99}"
"""
GCLOUD = r"""
[[ "$1 $2 $3" == "compute tpus queued-resources" ]] || exit 2
cd "$WORLD"
echo "$4" >>calls
echo "$*" >>commands
[[ $4 == create || -e state ]] || { echo "ERROR: NOT_FOUND" >&2; exit 1; }
case $4 in
  create)
    if [[ -e refuse && -e deleted ]]; then rm refuse; exit 1; fi
    [[ ! -e state ]] && echo PROVISIONING >state && mkdir host0 host1 ;;
  describe)
    if [[ -e failure ]]; then echo FAILED >state; fi
    if [[ $* == *--format=json* ]]; then cat failure; exit; fi
    cat state; if [[ $(<state) == PROVISIONING ]]; then echo ACTIVE >state; fi ;;
  delete) [[ $* == *--force* ]] && rm -rf state host0 host1 failure && touch deleted ;;
  scp) cp "$5" host0 && cp "$5" host1 ;;
  ssh)
    [[ $(<state) == ACTIVE ]] || exit 1
    for word; do [[ $word == --command=* ]] && command=${word#--command=}; done
    for host in 0 1; do
      (unset TOKEN; cd host$host && HOST=$host HOME=$PWD bash -c "$command") || failed=$?
    done
    # Polls come far faster here than in life, so let each host reach its outcome first.
    for host in 0 1; do
      while [[ $command == *"tpu_host.sh start"* && -z $failed ]] &&
        [[ ! -e host$host/sflm-jax/status && ! -e training.$host ]]; do sleep 0.01; done
    done
    exit "${failed:-0}" ;;
esac
"""
STAND_INS = {
    "python": PYTHON,
    "gcloud": GCLOUD,
    "python3": 'mkdir -p tools/bin && ln -sf "$WORLD/bin/uv" tools/bin',
    "uv": 'mkdir -p venv/bin && ln -sf "$WORLD/bin/python" venv/bin',
    "kubectl": """
        [[ $* == "get secret tokens "* ]] || { [[ $* == "create -f -" ]] && cat >manifest; }""",
    "sbatch": r"""
        while [[ $1 == --* ]]; do shift; done
        while rm -f requeued; SLURM_JOB_ID=7 bash -c 'BATCH_SHELL=$$ exec bash "$@"' - "$@"
          echo $? >job_status; [[ -e requeued ]]; do :; done""",
    "srun": r"""
        while [[ $1 == --* ]]; do shift; done
        HOST=0 "$@"; first=$?; HOST=1 "$@"; second=$?
        exit $((first > second ? first : second))""",
    "scontrol": '[[ $* == "requeue 7" ]] && touch requeued',
}


class World:
    def __init__(self, folder):
        self.folder = folder
        (folder / "bin").mkdir()
        for name, script in STAND_INS.items():
            (folder / "bin" / name).write_text(f"#!/bin/bash\n{script}\n")
            (folder / "bin" / name).chmod(0o755)
        self.env = {"PATH": f"{folder / 'bin'}:{os.defpath}", "WORLD": str(folder)}

    def plan(self, *attempts):
        for host, outcomes in enumerate(zip(*attempts, strict=True)):
            (self.folder / f"plan.{host}").write_text("".join(f"{x}\n" for x in outcomes))

    def start(self, launcher, *options, flags=FLAGS):
        # With -S the launcher has only the standard library, as on a login node.
        command = [sys.executable, "-S", LAUNCH / f"{launcher}.py", *OPTIONS[launcher].split()]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
        command += [*options, "--", *flags]
        return subprocess.Popen(command, cwd=self.folder, env=self.env, **output)

    def launch(self, *args, **kwargs):
        process = self.start(*args, **kwargs)
        try:
            output, _ = process.communicate(timeout=60)
        finally:
            process.kill()
        return process.returncode, output

    def read(self, name):
        return (self.folder / name).read_text(encoding="utf-8")

    def has(self, name):
        return (self.folder / name).exists()

    def starts(self):
        return len(self.read("starts.0"))

    def received(self):
        return [self.read(f"arguments.{host}").split("\0")[:-1] for host in (0, 1)]


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


def test_tpu_queues_again_after_preemption_and_deletes_the_pod_at_the_end(world):
    world.plan((75, "preempted"), (143, 143), (0, 0))
    status, output = world.launch("tpu", "--spot", "--max-crashes=0")
    assert status == 0, output
    lifecycle = [call for call in world.read("calls").split() if call in ("create", "delete")]
    assert lifecycle == ["create", "delete", "create", "delete"]
    assert world.starts() == 3
    assert world.received() == [RUN, RUN]


def test_tpu_shows_one_hosts_user_error_and_does_not_restart(world):
    world.plan((75, 1))
    status, output = world.launch("tpu")
    assert (status, world.starts(), world.has("state")) == (1, 1, False)
    assert "Error: no such corpus." in output


def test_tpu_ends_a_hung_host_before_a_restart_and_gives_up_on_repeated_crashes(world):
    world.plan(("trains", 134), (75, 134))
    status, _ = world.launch("tpu", "--max-crashes=1")
    assert (status, world.starts(), world.has("state")) == (1, 2, False)
    assert world.has("saved.0")


@pytest.mark.parametrize("launcher", ["tpu", "slurm"])
@pytest.mark.parametrize(("retries", "starts"), [(2, 3), (1, 2)])
def test_an_outage_has_its_own_limit_of_restarts(world, launcher, retries, starts):
    world.plan((75, 75), (75, 75), (0, 0))
    _, output = world.launch(launcher, "--max-crashes=0", f"--max-retries={retries}")
    assert (world.starts(), "--max-retries" in output) == (starts, retries == 1)


@pytest.mark.parametrize(("code", "status"), [(8, 0), (3, 1)])
def test_tpu_gives_googles_reason_and_queues_again_for_capacity(world, code, status):
    state = {"state": "FAILED", "failedData": {"error": {"code": code, "message": "The reason."}}}
    (world.folder / "failure").write_text(json.dumps({"state": state}))
    (world.folder / "refuse").touch()  # The first request to queue again fails too.
    world.plan((0, 0))
    result, output = world.launch("tpu")
    assert (result, "The reason." in output, world.has("state")) == (status, True, False)


def test_tpu_hands_a_secret_to_the_hosts_and_shows_it_nowhere(world):
    world.env["TOKEN"] = secret = "hf_s3cret 'a' $HOME\n`b`"
    world.plan((75, 75), (0, 0))
    options = [["--env=TOKEN"], ["--env=TOKEN", "--dry-run"], [f"--env=TOKEN={secret}"]]
    statuses, outputs = zip(*(world.launch("tpu", *words) for words in options), strict=True)
    assert statuses == (0, 0, 2)
    assert world.read("token.0") == world.read("token.1") == secret
    assert "s3cret" not in "".join(outputs) + world.read("commands")


def test_gke_refers_to_a_secret_that_exists(world):
    assert (world.launch("gke", "--secret=absent")[0], world.has("manifest")) == (1, False)
    assert world.launch("gke", "--secret=tokens")[0] == 0
    job = json.loads(world.read("manifest"))["spec"]["replicatedJobs"][0]["template"]["spec"]
    (container,) = job["template"]["spec"]["containers"]
    assert container["envFrom"] == [{"secretRef": {"name": "tokens"}}]


def test_stopping_the_tpu_launcher_checkpoints_and_deletes_the_pod(world):
    world.plan(("trains", "trains"))
    process, deadline = world.start("tpu"), time.monotonic() + 30
    while not (world.has("training.0") and world.has("training.1")) and time.monotonic() < deadline:
        time.sleep(0.01)
    process.terminate()
    process.communicate(timeout=60)
    assert (process.returncode, world.has("state")) == (143, False)
    assert world.has("saved.0") and world.has("saved.1")


def test_tpu_leaves_an_existing_resource_of_the_same_name_alone(world):
    (world.folder / "state").write_text("ACTIVE\n")
    assert world.launch("tpu")[0] == 1
    assert world.read("calls") == "create\n"


def test_tpu_dry_run_prints_the_commands_and_calls_nothing(world):
    status, output = world.launch("tpu", "--dry-run", "--spot", "--slices=2")
    words = shlex.split(output)
    start = [word for word in words if word.startswith("--command=")][-1]
    assert (status, world.has("calls")) == (0, False)
    assert {"--spot", "--node-count=2", "delete"} <= set(words)
    assert shlex.split(start)[3:] == RUN


@pytest.mark.parametrize("launcher", ["tpu", "gke"])
def test_a_work_folder_that_would_vanish_with_the_hosts_is_refused(world, launcher):
    status, output = world.launch(launcher, flags=["--config=owt", "--workdir", "runs/owt"])
    assert status == 2
    assert "--workdir=gs://" in output


def expand(word, variables):
    """What Kubernetes does to a container's argument."""
    pieces = word.split("$$")
    for name, value in variables.items():
        pieces = [piece.replace(f"$({name})", value) for piece in pieces]
    return "$".join(pieces)


def jobset_action(spec, status, evicted=False):
    """What the Job and JobSet controllers do when a pod fails; the first matching rule wins."""
    job = spec["replicatedJobs"][0]["template"]["spec"]
    matches = [
        rule["action"]
        for rule in job["podFailurePolicy"]["rules"]
        if (status in rule["onExitCodes"]["values"] if "onExitCodes" in rule else evicted)
    ]
    action = [*matches, "Count"][0]
    if action == "Ignore" or (action == "Count" and job["backoffLimit"]):
        return "replace one pod"
    reason = "PodFailurePolicy" if action == "FailJob" else "BackoffLimitExceeded"
    rules = [r for r in spec["failurePolicy"]["rules"] if reason in r["onJobFailureReasons"]]
    return rules[0]["action"] if rules else "RestartJobSet"


def test_gke_submits_the_dry_runs_jobset_with_a_pod_for_each_host(world):
    _, printed = world.launch("gke", "--slices=3", "--dry-run")
    assert not world.has("manifest")
    assert world.launch("gke", "--slices=3")[0] == 0
    assert json.loads(world.read("manifest")) == json.loads(printed)
    (slices,) = json.loads(printed)["spec"]["replicatedJobs"]
    job = slices["template"]["spec"]
    assert (slices["replicas"], job["parallelism"], job["completions"]) == (3, 2, 2)
    (container,) = job["template"]["spec"]["containers"]
    assert [expand(word, {"HOME": "/root"}) for word in container["args"]] == RUN


def test_gke_restarts_every_pod_unless_the_error_is_the_users(world):
    world.launch("gke")
    spec = json.loads(world.read("manifest"))["spec"]
    assert jobset_action(spec, 1) == "FailJobSet"
    for status, evicted in [(143, True), (1, True), (75, False), (134, False)]:
        assert jobset_action(spec, status, evicted) == "RestartJobSet"


@pytest.mark.parametrize("topology", ["3x3", "eight"])
def test_gke_refuses_a_topology_that_is_not_whole_hosts(world, topology):
    assert world.launch("gke", f"--topology={topology}")[0] == 2


@pytest.mark.parametrize(
    ("attempts", "job_status"),
    [
        pytest.param([(143, 143), (143, 143), (75, 134), (0, 0)], 0, id="preempted"),
        pytest.param([(75, 1)], 1, id="user error on one host"),
        pytest.param([(75, 134), (75, 134)], 134, id="keeps crashing"),
        pytest.param([(143, "cancelled")], 143, id="cancelled"),
    ],
)
def test_slurm_requeues_only_while_a_restart_can_help(world, attempts, job_status):
    world.plan(*attempts)
    world.launch("slurm", "--max-crashes=1")
    assert (world.starts(), int(world.read("job_status"))) == (len(attempts), job_status)
    assert world.received() == [RUN, RUN]


def test_slurm_dry_run_prints_a_command_that_submits_the_same_job(world):
    world.plan((0, 0))
    _, printed = world.launch("slurm", "--dry-run")
    assert not world.has("job_status")
    assert {"--ntasks-per-node=2", "--requeue", "--signal=TERM@300"} <= set(printed.split())
    subprocess.run(["bash", "-c", printed], cwd=world.folder, env=world.env, check=True)
    assert world.received() == [RUN, RUN]
