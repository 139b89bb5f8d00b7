"""The command line that the launchers share: their own options, `--`, then the run's flags."""

import argparse
import sys


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(
        description=description,
        usage="%(prog)s [options] -- FLAGS OF sflm_jax.main",
        allow_abbrev=False,
    )
    result.add_argument("--name", default="sflm-jax", help="of the job (default: %(default)s)")
    result.add_argument("--dry-run", action="store_true", help="print what would be submitted")
    return result


def add_restart_limits(options: argparse.ArgumentParser) -> None:
    add = options.add_argument
    add("--max-crashes", type=int, default=10, help="restarts after a crash (default: 10)")
    add("--max-retries", type=int, default=100, help="after an outage, status 75 (default: 100)")


def parse(options: argparse.ArgumentParser, *, needs_bucket: bool) -> argparse.Namespace:
    """Parses the options. `run` in the result holds Python's arguments on every host."""
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    args, flags = options.parse_args(words[:end]), words[end + 1 :]
    if not flags:
        options.error("put the run's flags after --, as in: -- --config=owt")
    known = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    known.add_argument("--workdir", default="")
    if needs_bucket and not known.parse_known_args(flags)[0].workdir.startswith("gs://"):
        options.error("the hosts' disks go with the hosts, so give the run --workdir=gs://...")
    args.run = ["-m", "sflm_jax.main", "--distributed", *flags]
    return args
