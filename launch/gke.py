"""Trains on TPU slices of a GKE cluster, as a JobSet that restarts as a whole."""

import argparse
import json
import math
import re
import subprocess
import sys

import arguments


def pod(args: argparse.Namespace) -> dict:
    nodes = {
        "cloud.google.com/gke-tpu-accelerator": args.accelerator,
        "cloud.google.com/gke-tpu-topology": args.topology,
    }
    if args.spot:
        nodes["cloud.google.com/gke-spot"] = "true"
    container = {
        "name": "train",
        "image": args.image,
        "command": ["python"],
        # Kubernetes expands $(NAME) in arguments and reads $$ as $.
        "args": [word.replace("$", "$$") for word in args.run],
        "env": [{"name": "SFLM_JAX_CACHE", "value": "/cache"}],
        "envFrom": [{"secretRef": {"name": name}} for name in args.secret],
        "volumeMounts": [{"name": "cache", "mountPath": "/cache"}],
        # Between the hosts of a slice, between slices, and JAX's coordinator.
        "ports": [{"containerPort": port} for port in (8471, 8080, 8482)],
        "resources": {"limits": {"google.com/tpu": args.chips_per_host}},
    }
    return {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 300,  # Time to checkpoint.
        "serviceAccountName": args.service_account,
        "nodeSelector": nodes,
        "containers": [container],
        "volumes": [{"name": "cache", "emptyDir": {}}],
    }


def jobset(args: argparse.Namespace, hosts: int) -> dict:
    """One Job for each slice. A user error fails the set; any other failure restarts it."""
    evicted = {
        "action": "Count",
        "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}],
    }
    user_error = {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [1]}}
    job = {
        "completionMode": "Indexed",
        "parallelism": hosts,
        "completions": hosts,
        "backoffLimit": 0,  # A lone pod cannot rejoin the others.
        "podFailurePolicy": {"rules": [evicted, user_error]},
        "template": {"spec": pod(args)},
    }
    one_pool_each = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"}
    give_up = {"action": "FailJobSet", "onJobFailureReasons": ["PodFailurePolicy"]}
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {"name": args.name, "annotations": one_pool_each},
        "spec": {
            "failurePolicy": {"maxRestarts": args.max_restarts, "rules": [give_up]},
            "replicatedJobs": [
                {"name": "slice", "replicas": args.slices, "template": {"spec": job}}
            ],
        },
    }


def main() -> int:
    parser = arguments.parser(__doc__)
    add = parser.add_argument
    add("--image", required=True, help="built from launch/Dockerfile")
    add("--accelerator", required=True, help="the nodes' label, such as tpu-v5-lite-podslice")
    add("--topology", required=True, help="of one slice, such as 8x8")
    add("--chips-per-host", type=int, default=4, help="(default: 4)")
    add("--slices", type=int, default=1)
    add("--spot", action="store_true")
    add("--service-account", default="default", help="a Kubernetes one that can write the bucket")
    add("--secret", action="append", default=[], help="a Secret whose keys become variables")
    add("--max-restarts", type=int, default=100, help="preemptions count too (default: 100)")
    args = arguments.parse(parser, needs_bucket=True)
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*)+", args.topology):
        parser.error(f"--topology={args.topology} is not of the form 8x8 or 4x4x4")
    chips = math.prod(map(int, args.topology.split("x")))
    if args.chips_per_host < 1 or chips % args.chips_per_host:
        parser.error(f"--chips-per-host={args.chips_per_host} does not divide {chips} chips")
    if not all(re.fullmatch(r"[a-z0-9.-]+", name) for name in args.secret):
        parser.error("--secret takes the name of a Kubernetes Secret, never a value")

    manifest = json.dumps(jobset(args, chips // args.chips_per_host), indent=2)
    if args.dry_run:
        print(manifest)
        return 0
    for name in args.secret:  # Without it the pods would hold their TPUs and never start.
        if subprocess.run(["kubectl", "get", "secret", name, "--output=name"]).returncode:
            sys.exit(f"Error: create the Secret {name} first; see docs/launching.md.")
    return subprocess.run(["kubectl", "create", "-f", "-"], input=manifest, text=True).returncode


if __name__ == "__main__":
    sys.exit(main())
