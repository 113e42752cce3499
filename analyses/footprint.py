"""Wall time and peak memory of whole commands, from the start of the process to its end.

python analyses/footprint.py
python analyses/footprint.py gpt2 openai-community/gpt2-medium   # how they grow with the model
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

COMMANDS = [
    "--help",
    "ablate gpt2 --layer 5",
    "ablate gpt2 --estimate",
    "detect gpt2",
    "detect gpt2 --n 160",
    "circuits gpt2",
    "circuits gpt2 --into all",
    "attribute gpt2 --text {sample} --context 512 --tokens 1024",
    "attribute gpt2 --text {sample} --context 512 --tokens all",
    "check gpt2",
    "report gpt2 --json",
]
ON_EACH_MODEL = [
    "check {model} --context 256",
    "detect {model} --n 2",
    "ablate {model} --tokens 256 --verify 4",
    "trace {model} --task ioi --n 4",
]


def measure(command: str, shown: bool = False) -> tuple[float, float, float]:
    """Seconds on the clock, seconds of CPU time, and peak GB."""
    # Nothing heavy is imported here: a child's peak memory starts from its parent's.
    sample = Path(__file__).parents[1] / "headscope" / "data" / "sample.txt"
    program, start = Path(sys.executable).with_name("headscope"), time.perf_counter()
    arguments = [part.format(sample=sample) for part in command.split()]
    child = subprocess.Popen([program, *arguments], stdout=2 if shown else subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status and not shown:
        sys.exit(f"headscope {command} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", help="their own output goes to stderr")
    if models := parser.parse_args().models:
        print("| command | CPU seconds | peak GB |\n| --- | --- | --- |")
        for command in (line.format(model=model) for line in ON_EACH_MODEL for model in models):
            _, seconds, peak = measure(command, shown=True)
            print(f"| `headscope {command}` | {seconds:.0f} | {peak:.2f} |", flush=True)
        return
    print("| command | seconds | peak GB |\n| --- | --- | --- |")
    for command in COMMANDS:
        seconds, _, peak = measure(command)
        print(f"| `headscope {command.format(sample='sample.txt')}` | {seconds:.2f} | {peak:.2f} |")


if __name__ == "__main__":
    main()
