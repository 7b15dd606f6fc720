"""Run a command, and every process that it starts, on a simulated GPU. state.py explains the settings."""

import argparse
import os
import subprocess
import sys
import tempfile

from tests.simulated_gpu import stubs
from tests.simulated_gpu.state import Settings, SimulatedGpu


def main():
    parser = argparse.ArgumentParser("python -m tests.simulated_gpu", description=__doc__)
    parser.add_argument("--state", help="Keep the machine in this folder, so that later commands can load its engines.")
    for name, default in vars(Settings()).items():
        how = {"action": argparse.BooleanOptionalAction} if isinstance(default, bool) else {"type": type(default)}
        parser.add_argument("--" + name.replace("_", "-"), default=default, **how)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    settings = vars(parser.parse_args())
    state, command = settings.pop("state"), settings.pop("command")
    if not command:
        parser.error("give a command to run")
    with tempfile.TemporaryDirectory() as scratch:
        gpu = SimulatedGpu(state or scratch)
        gpu.set(**settings)
        gpu.clear_log()
        try:
            environment = os.environ | gpu.environment(stubs.compiled())
        except stubs.Unavailable as error:
            parser.error(str(error))
        status = subprocess.run(command, env=environment).returncode
        for message in gpu.errors:
            print(f"simulated GPU: {message}", file=sys.stderr)
    return status


sys.exit(main())
