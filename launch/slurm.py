"""Trains on the GPUs of a Slurm cluster, in a job that requeues itself until the run ends."""

import pathlib
import shlex
import subprocess
import sys

import arguments


def main() -> int:
    parser = arguments.parser(__doc__)
    add = parser.add_argument
    add("--nodes", type=int, default=1)
    add("--gpus-per-node", type=int, default=8, help="(default: 8)")
    add("--time", required=True, help="the limit of each turn, such as 12:00:00")
    add("--sbatch-flag", action="append", default=[], help="as in --sbatch-flag=--partition=gpu")
    arguments.add_restart_limits(parser)
    args = arguments.parse(parser, needs_bucket=False)

    command = ["sbatch", f"--job-name={args.name}", f"--nodes={args.nodes}", f"--time={args.time}"]
    # Under Slurm, JAX gives each process one GPU.
    command += [f"--{what}-per-node={args.gpus_per_node}" for what in ("gpus", "ntasks")]
    # Five minutes before the limit the tasks, but not the script, are told to checkpoint.
    command += ["--signal=TERM@300", "--requeue", "--open-mode=append", *args.sbatch_flag]
    script = pathlib.Path(__file__).resolve().with_name("slurm_job.sh")
    limits = map(str, (args.max_crashes, args.max_retries))
    command += [str(script), *limits, "python", "-u", *args.run]
    if args.dry_run:
        print(shlex.join(command))
        return 0
    return subprocess.run(command).returncode


if __name__ == "__main__":
    sys.exit(main())
