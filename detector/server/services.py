"""Job admission and analysis, shared by the pages and the APIs."""

import asyncio
import contextvars
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from starlette.requests import Request

from detector.core.results import Mode
from detector.core.settings import Settings
from detector.errors import PhotoError
from detector.explain.analysis import Analysis
from detector.feedback.service import Feedback
from detector.inference import threads
from detector.inference.progress import Progress
from detector.media.files import is_clip
from detector.pipeline import Detector
from detector.server.gpu import ModelRunner
from detector.server.metrics import ServerMetrics
from detector.server.rate_limits import RateLimiter
from detector.server.result_cache import ResultCache, compute_file_digest
from detector.server.scheduler import MAX_JOBS, JobHandle, JobScheduler
from detector.server.uploads import UploadStore

PHOTOS_PER_GPU_CALL = 25


class Services:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.feedback = settings, Feedback(settings)
        self.scheduler = JobScheduler(max(2, min(4, threads.count_cores() // 2)))
        self.metrics = ServerMetrics(self.scheduler, self.feedback)
        self.models = ModelRunner(settings.model, self.scheduler, self.metrics)
        self.manifest = self.models.detector.manifest
        self.uploads = UploadStore(settings.home / "uploads", settings.upload_megabytes * 10**6)
        self.result_cache, self.rate_limiter = ResultCache(), RateLimiter(settings)
        self._executor = ThreadPoolExecutor(2 * MAX_JOBS, "job")

    @contextmanager
    def admit_job(self, request: Request, action: str) -> Iterator[JobHandle]:
        """Consume the visitor's quota for `action`. Exiting the context cancels the job."""
        visitor = self.rate_limiter.identify_visitor(request)
        with self.scheduler.admit_job(visitor) as job:
            self.rate_limiter.consume_quota(visitor, action)
            yield job

    def create_job_dependency(self, action: str) -> Callable[[Request], AsyncIterator[JobHandle]]:
        async def get_job(request: Request) -> AsyncIterator[JobHandle]:
            with self.admit_job(request, action) as job:
                yield job

        return get_job

    def run_in_thread[Output](self, function: Callable[..., Output], *arguments: Any) -> asyncio.Future[Output]:
        """The context variables are copied, because `spaces` reads the visitor's request from them."""
        future = asyncio.wrap_future(self._executor.submit(contextvars.copy_context().run, function, *arguments))
        future.add_done_callback(lambda done: done.cancelled() or done.exception())  # The caller may have left.
        return future

    def analyze_files(
        self, job: JobHandle, paths: Sequence[Path], mode: Mode = "full", maps: bool = False
    ) -> Iterator[tuple[int, Analysis]]:
        """Yield each file's index and analysis as it completes. The slot is released between files."""
        photo_indices: list[int] = []

        def analyze_group(indices: Sequence[int], is_long: bool) -> Iterator[tuple[int, Analysis]]:
            tasks = [partial(_analyze_path, paths[index], mode, maps) for index in indices]
            started_at = time.monotonic()
            with self.scheduler.acquire_slot(job, is_long or len(paths) > 1):
                analyses = self.models.run_pipelines(job, tasks)
            for analysis in analyses:
                self.result_cache.put(analysis)
                self.metrics.record_check(analysis.result, (time.monotonic() - started_at) / len(tasks))
            return zip(indices, analyses, strict=True)

        for index, path in enumerate(paths):
            if cached := self.result_cache.get(compute_file_digest(path), mode, maps):
                yield index, cached
            elif is_clip(path):  # Never grouped: it holds a pixel reservation while it waits for the GPU.
                yield from analyze_group([index], is_long=True)
            else:
                photo_indices.append(index)
            is_full = len(photo_indices) == (PHOTOS_PER_GPU_CALL if self.models.batches_files else 1)
            if photo_indices and (is_full or index == len(paths) - 1):
                yield from analyze_group(photo_indices, is_long=False)
                photo_indices = []

    def analyze_file(self, job: JobHandle, path: Path, mode: Mode = "full", maps: bool = False) -> Analysis:
        ((_, analysis),) = self.analyze_files(job, [path], mode, maps)
        return analysis

    def require_analysis(self, job: JobHandle, path: Path, mode: Mode = "full", maps: bool = True) -> Analysis:
        """Like `analyze_file`, but raise `PhotoError` for an unreadable file."""
        analysis = self.analyze_file(job, path, mode, maps)
        if analysis.result["error"]:
            raise PhotoError(analysis.result["error"])
        return analysis


def _analyze_path(path: Path, mode: Mode, maps: bool, detector: Detector, progress: Progress) -> Analysis:
    progress(0, 1)
    return detector.analyze_with_maps(path, mode, maps, progress)
