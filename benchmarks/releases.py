"""Times a start and a clip in this checkout and in an earlier one, through their command lines and libraries.

mkdir earlier && git archive fc42c98 | tar -x -C earlier
python -m benchmarks.releases earlier
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from benchmarks.pictures import ONE_MP, compose_scene, write_pan, write_scene
from benchmarks.timing import print_comparison
from tests.samples import EILEEN

ROOT = Path(__file__).parent.parent
TIME_CLIP = (
    "import sys, timeit; from detector import Detector; detector = Detector.load(); detector.analyze(sys.argv[1]); "
    "print(timeit.timeit(lambda: detector.analyze(sys.argv[2]), number=1))"
)


def measure_scan(checkout: Path, *arguments: str | Path) -> tuple[float, int]:
    """Return the duration in seconds and the peak resident memory in bytes."""
    start, command = time.perf_counter(), [sys.executable, "-m", "detector", "scan", *arguments]
    process = subprocess.Popen(command, cwd=checkout, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, command)
    return time.perf_counter() - start, 1024 * usage.ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("earlier", type=Path, help="a directory with the earlier release's files")
    parser.add_argument("--repeats", type=int, default=3)
    arguments, people = parser.parse_args(), [Image.open(EILEEN)]
    checkouts = (ROOT, arguments.earlier)
    with tempfile.TemporaryDirectory() as name:
        os.environ["FACETELL_HOME"] = f"{name}/home"
        photo = write_scene(Path(name, "photo.jpg"), people, ONE_MP)
        clip = write_pan(Path(name, "clip.mp4"), compose_scene(people, (2040, 1080)), 30, 1)
        for mode in ("full", "fast"):
            for label in ("First", "Second"):
                seconds, peak_bytes = measure_scan(ROOT, photo, "--mode", mode)
                print(f"{label} start in mode {mode}: {seconds:.1f} s, peak {peak_bytes / 1e9:.2f} GB", flush=True)
        times = [[measure_scan(checkout, photo)[0] for checkout in checkouts] for _ in range(arguments.repeats)]
        print_comparison("Start to first verdict", *map(statistics.median, zip(*times, strict=True)), against="earlier")
        command = [sys.executable, "-c", TIME_CLIP, photo, clip]
        clip_times = [float(subprocess.check_output(command, cwd=checkout)) for checkout in checkouts]
        print_comparison("A 30 s 1080p clip", *clip_times, against="earlier")


if __name__ == "__main__":
    main()
