"""Latency of one visitor's photo, and the server's peak memory, while a server on loopback is under each load."""

import argparse
import itertools
import socket
import statistics
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import httpx
from PIL import Image

from benchmarks.pictures import ONE_MP, compose_scene
from benchmarks.timing import measure_seconds
from detector.core.settings import read_settings
from detector.media.photo import encode_image
from detector.server.uploads import MAX_FILES
from tests.samples import EILEEN, portrait, write_clip
from tests.serving import PageClient, Server

LOADS = ("batches", "bursts", "crowds", "119mp", "8k", "stalled", "all")
CONNECTION_COUNT, BATCH_COUNT, STALLED_COUNT = 12, 20, 160
PAUSE_SECONDS = 8  # Between the timed photos, so that the load makes progress.
FLOOD_ADDRESS, VISITOR_ADDRESS = "192.0.2.1", "192.0.2.2"  # Only ever sent in X-Forwarded-For.

_padding_lengths = itertools.count(1)


def make_unique(data: bytes) -> bytes:
    """Append a `free` MP4 box, which image decoders ignore too, so that the result cache misses."""
    return data + (16).to_bytes(4) + b"free" + next(_padding_lengths).to_bytes(8)


def create_files(load: str, directory: Path) -> dict[str, bytes]:
    if load == "bursts":
        return {"photo": encode_image(portrait(), "JPEG")}
    if load == "crowds":
        crowd = Image.new("RGB", (3000, 2400))
        for index in range(500):
            crowd.paste(portrait(seed=index, side=120), (index % 25 * 120, index // 25 * 120))
        return {"crowd": encode_image(crowd, "JPEG")}
    if load == "119mp":
        huge = Image.open(EILEEN).resize((10_900, 10_900), Image.Resampling.BILINEAR)
        return {"webp": encode_image(huge, "WEBP", quality=30, method=0), "jpeg": encode_image(huge, "JPEG")}
    frames, options = [Image.open(EILEEN).resize((7680, 4320))] * 12, {"preset": "ultrafast", "crf": "40"}
    return {"8k": write_clip(directory / "8k.mp4", frames, coding=options).read_bytes()}


def post_file(http: httpx.Client, address: str, data: bytes) -> httpx.Response:
    return http.post("/api/analyze", files={"file": make_unique(data)}, headers={"X-Forwarded-For": address})


def send_file(http: httpx.Client, address: str, name: str, data: bytes) -> object:
    status = post_file(http, address, data).status_code
    time.sleep(status == 429)  # Otherwise the load generator would use the cores being measured.
    return name, status


def run_batch(page: PageClient, data: bytes) -> object:
    page.run_event("Add up to", page.upload_files(*(make_unique(data) for _ in range(MAX_FILES))))
    return "batch"


def stall_upload(port: int, address: str) -> object:
    """Send 1 MB of a 2 MB upload, then wait for the server's timeout."""
    head = f"POST /api/analyze HTTP/1.1\r\nHost: test\r\nX-Forwarded-For: {address}\r\nContent-Length: 2000000\r\n"
    head += 'Content-Type: multipart/form-data; boundary=x\r\n\r\n--x\r\nContent-Disposition: form-data; name="file"; '
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(f'{head}filename="a"\r\n\r\n'.encode() + bytes(1_000_000))
        status = connection.recv(12)[9:].decode()
    time.sleep(status != "408")
    return "stalled", status


def create_clients(load: str, server: Server, http: httpx.Client, photo: bytes) -> list[Callable]:
    """Return one function per connection. Each returns an outcome to count."""
    if load == "batches":
        pages = [PageClient(server.url, {"X-Forwarded-For": f"198.51.100.{index}"}) for index in range(BATCH_COUNT)]
        return [partial(run_batch, page, photo) for page in pages]
    clients: list[Callable] = []
    if load in ("stalled", "all"):
        clients += [partial(stall_upload, server.port, f"203.0.113.{index // 8}") for index in range(STALLED_COUNT)]
    names = [name for name in ("bursts", "crowds", "119mp", "8k") if load in (name, "all")]
    files = [file for name in names for file in create_files(name, server.home).items()]
    for index, (name, data) in zip(range(CONNECTION_COUNT), itertools.cycle(files)):
        address = FLOOD_ADDRESS if name == "photo" else f"198.51.100.{index}"  # A burst is one visitor's.
        clients.append(partial(send_file, http, address, name, data))
    return clients


def measure_load(load: str, server: Server, seconds: float) -> str:
    """Return a summary. The clients are left running, and end when the server does."""
    photo = encode_image(compose_scene([Image.open(EILEEN)], ONE_MP), "JPEG", quality=92)
    http, outcomes = httpx.Client(base_url=server.url, trust_env=False, timeout=1800), Counter[object]()

    def check_photo() -> None:
        post_file(http, VISITOR_ADDRESS, photo).raise_for_status()

    def repeat_until_disconnected(client: Callable[[], object]) -> None:
        with suppress(httpx.HTTPError, OSError):
            while True:
                outcomes[client()] += 1

    quiet_seconds, quiet_bytes = measure_seconds(check_photo, 3), server.get_memory_bytes()
    for client in create_clients(load, server, http, photo):
        threading.Thread(target=repeat_until_disconnected, args=(client,), daemon=True).start()
    while load == "batches" and server.get_metric("queue_jobs") < BATCH_COUNT:  # They are still uploading.
        time.sleep(0.5)
    ratios, deadline = [], time.monotonic() + seconds
    while time.monotonic() < deadline:
        time.sleep(PAUSE_SECONDS)
        ratios.append(measure_seconds(check_photo, 1, warm=False) / quiet_seconds)
    return (
        f"{load}: quiet {quiet_seconds:.2f} s and {quiet_bytes / 1e9:.2f} GB; {len(ratios)} photos, median "
        f"{statistics.median(ratios):.1f}×, worst {max(ratios):.1f}×; {server.get_metric('queue_jobs'):.0f} jobs; "
        f"outcomes {dict(outcomes)}; peak {server.get_memory_bytes('VmHWM') / 1e9:.2f} GB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=LOADS)
    parser.add_argument("--seconds", type=float, default=180, help="the duration of each load")
    arguments = parser.parse_args()
    settings = {"FACETELL_TRUSTED_PROXIES": "1", "FACETELL_CHECKS_PER_MINUTE": "100000"}
    with tempfile.TemporaryDirectory() as home:  # So the first load meets a first start, which needs the most memory.
        for load in arguments.loads:
            with Server(read_settings().model, Path(home), **settings) as server:
                print(measure_load(load, server, arguments.seconds), flush=True)
                server.process.kill()


if __name__ == "__main__":
    main()
