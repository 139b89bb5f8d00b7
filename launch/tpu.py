"""Trains on Cloud TPU VMs: queues for them, queues again after preemption, and deletes them."""

import argparse
import collections
import io
import json
import os
import pathlib
import re
import shlex
import signal
import subprocess
import sys
import tarfile
import tempfile
import time

import arguments

CHECKOUT = pathlib.Path(__file__).resolve().parents[1]
SHIPPED = ["pyproject.toml", "README.md", "LICENSE", "sflm_jax", "configs", "launch/tpu_host.sh"]
EVERY_HOST = ["--node=all", "--worker=all"]
UNPACK = "mkdir -p sflm-jax/source && tar -xf sflm-jax.tar -C sflm-jax/source"
# google.rpc.Code: DEADLINE_EXCEEDED, RESOURCE_EXHAUSTED, ABORTED, INTERNAL and UNAVAILABLE.
# A zone without capacity gives the second or the fourth.
TRANSIENT_CODES = {4, 8, 10, 13, 14}
NO_CRASH = {"0", "75", "143", "running", "lost", "not started"}


class Pod:
    """A queued resource and its hosts."""

    def __init__(self, args: argparse.Namespace, archive: pathlib.Path) -> None:
        self.args, self.archive = args, archive

    def gcloud(self, *words: str, capture: bool = False) -> subprocess.CompletedProcess[str]:
        command = ["gcloud", "compute", "tpus", "queued-resources", *words, "--quiet"]
        command += [f"--zone={self.args.zone}", f"--project={self.args.project}"]
        if self.args.dry_run:
            print(shlex.join(command))
            return subprocess.CompletedProcess(command, 0, "", "")
        return subprocess.run(command, capture_output=capture, text=True, errors="replace")

    def hosts(self, *action: str, capture: bool = False) -> subprocess.CompletedProcess[str]:
        command = shlex.join(["bash", "sflm-jax/source/launch/tpu_host.sh", *action])
        if action == ("install",):
            command = f"{UNPACK} && {command}"
        # Without keep-alives a connection to a preempted host never ends.
        flags = [*EVERY_HOST, "--ssh-flag=-oServerAliveInterval=30", f"--command={command}"]
        return self.gcloud("ssh", self.args.name, *flags, capture=capture)

    def create(self) -> bool:
        args = self.args
        flags = [f"--accelerator-type={args.accelerator}", f"--runtime-version={args.runtime}"]
        flags += [f"--node-count={args.slices}" if args.slices > 1 else f"--node-id={args.name}"]
        return not self.gcloud("create", args.name, *flags, *args.create_flag).returncode

    def state(self) -> str:
        """Empty when gcloud cannot tell, as in a network outage."""
        reply = self.gcloud("describe", self.args.name, "--format=value(state.state)", capture=True)
        print(reply.stderr, end="", file=sys.stderr)
        return "DELETED" if "NOT_FOUND" in reply.stderr else reply.stdout.strip()

    def failure(self) -> dict | None:
        """Google's code and message for a FAILED resource, or None when gcloud cannot tell."""
        reply = self.gcloud("describe", self.args.name, "--format=json", capture=True)
        if reply.returncode:
            return None
        return json.loads(reply.stdout)["state"].get("failedData", {}).get("error", {})

    def start(self) -> bool:
        copy = self.gcloud("scp", str(self.archive), f"{self.args.name}:", *EVERY_HOST)
        steps = [["install"], ["start", *self.args.run]]
        return not copy.returncode and all(not self.hosts(*step).returncode for step in steps)

    def statuses(self) -> set[str]:
        """Of the hosts that answer: an exit status, "running" or "lost"."""
        return set(re.findall(r"sflm-jax status: (\w+)", self.hosts("status", capture=True).stdout))

    def delete(self) -> None:
        for _ in range(30):  # A resource cannot be deleted while it is being provisioned.
            if not self.gcloud("delete", self.args.name, "--force").returncode:
                return
            if self.state() == "DELETED":
                return
            time.sleep(self.args.poll_seconds)
        sys.exit(f"Error: could not delete {self.args.name}, which may still be billed.")


def acquire(pod: Pod) -> None:
    name, replacing = pod.args.name, False
    while (state := pod.state()) != "ACTIVE":
        print(f"{name}: {state or 'no answer'}", flush=True)
        if state == "DELETED" and not replacing:
            sys.exit(f"Error: the queued resource {name} is {state}.")
        ended = state == "SUSPENDED"  # Preempted; such a resource never becomes active again.
        if state == "FAILED" and (failure := pod.failure()) is not None:
            reason = failure.get("message", "Google gives no reason")
            if not (ended := failure.get("code") in TRANSIENT_CODES):
                sys.exit(f"Error: the queued resource {name} failed: {reason}")
            print(f"{name}: {reason}", flush=True)
        if ended:
            pod.delete()
        if ended or state == "DELETED":
            replacing = not pod.create()
        time.sleep(pod.args.poll_seconds)


def watch(pod: Pod) -> set[str]:
    """Waits for an attempt to end. Returns the hosts' statuses, or none if the pod is gone."""
    ending = False
    while pod.state() in ("ACTIVE", ""):
        statuses = pod.statuses()
        # The host at fault may be the last to exit, so poll once more after the first failure.
        if statuses and (ending or "running" not in statuses):
            return statuses
        ending = bool(statuses - {"running", "0"})
        time.sleep(pod.args.poll_seconds)
    return set()


def supervise(pod: Pod) -> None:
    limits = {"crashes": pod.args.max_crashes, "retries": pod.args.max_retries}
    counts: collections.Counter[str] = collections.Counter()
    while True:
        acquire(pod)
        statuses = watch(pod) if pod.start() else {"not started"}
        if statuses == {"0"}:
            return
        if pod.state() == "ACTIVE" and not statuses <= {"143", "running"}:
            pod.hosts("log")
            if "1" in statuses:
                sys.exit("Error: the run failed in a way that a restart will not mend.")
            kind = "retries" if statuses <= NO_CRASH else "crashes"
            counts[kind] += 1
            if counts[kind] > limits[kind]:
                sys.exit(f"Error: the run needs more than --max-{kind}={limits[kind]} restarts.")
        print(f"Restarting ({', '.join(sorted(statuses)) or 'preempted'})", flush=True)
        time.sleep(pod.args.poll_seconds)


def pack(path: pathlib.Path, variables: list[str]) -> None:
    """The checkout, and the variables in a file: other users can read a command line."""
    exports = os.fsencode("".join(f"export {v}={shlex.quote(os.environ[v])}\n" for v in variables))
    environment = tarfile.TarInfo("environment")
    environment.size, environment.mode, environment.mtime = len(exports), 0o600, time.time()
    path.touch(0o600)  # scp gives the copies the same mode.
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        archive.addfile(environment, io.BytesIO(exports))
        for name in SHIPPED:
            archive.add(
                CHECKOUT / name, name, filter=lambda f: None if "__pycache__" in f.name else f
            )


def main() -> None:
    parser = arguments.parser(__doc__)
    add = parser.add_argument
    add("--project", required=True)
    add("--zone", required=True)
    add("--accelerator", required=True, help="of one slice, such as v5litepod-64")
    add("--runtime", required=True, help="the TPU software version, such as v2-alpha-tpuv5-lite")
    add("--slices", type=int, default=1)
    add("--spot", dest="create_flag", action="append_const", const="--spot", default=[])
    add("--create-flag", action="append", help="for gcloud, as in --create-flag=--reserved")
    add("--env", action="append", default=[], metavar="NAME", help="a variable for the hosts")
    arguments.add_restart_limits(parser)
    add("--poll-seconds", type=float, default=60, help="(default: 60)")
    args = arguments.parse(parser, needs_bucket=True)
    if not all(re.fullmatch(r"[A-Za-z_]\w*", v, re.ASCII) and v in os.environ for v in args.env):
        # The word is not shown, as it may be the secret itself.
        parser.error("--env takes the name of an exported variable, as in --env=HF_TOKEN")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    with tempfile.TemporaryDirectory() as folder:
        pod = Pod(args, pathlib.Path(folder) / "sflm-jax.tar")
        # Packed once, so that later edits to the checkout do not reach a restart.
        pack(pod.archive, args.env)
        if not pod.create():  # Outside the try: a name that is taken is somebody else's to delete.
            sys.exit(f"Error: could not create the queued resource {args.name}.")
        try:
            if args.dry_run:
                pod.start()
            else:
                supervise(pod)
        finally:
            if pod.state() == "ACTIVE":
                pod.hosts("stop")
            pod.delete()


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
