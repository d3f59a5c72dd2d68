"""Batches the inference of several files for a GPU, and runs it on ZeroGPU with a CPU fallback.

The ZeroGPU worker is a forked process: it inherits `_gpu_predictor`, and tasks and their results are pickled.
Decoding and face detection stay in the server process.
"""

import copy
import logging
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from queue import SimpleQueue

from detector.bundle.loading import Bundle
from detector.bundle.manifest import Manifest
from detector.core.settings import is_on_zerogpu
from detector.inference.predictor import Prediction, PredictionRequest, Predictor
from detector.inference.progress import Progress, ignore_progress
from detector.pipeline import Detector
from detector.server.metrics import ServerMetrics
from detector.server.scheduler import Cancelled, JobHandle, JobScheduler

logger = logging.getLogger(__name__)

STARTUP_SECONDS, SECONDS_PER_CROP = 4, 0.05  # ZeroGPU refuses a duration above the visitor's remaining quota.

type InferenceTask[Output] = Callable[[Predictor, Progress], Output]
type PipelineTask[Output] = Callable[[Detector, Progress], Output]

_gpu_predictor: Predictor


def _run_on_gpu[Output](task: InferenceTask[Output], crop_count: int) -> Output:
    return task(_gpu_predictor, ignore_progress)


def _estimate_gpu_seconds(task: InferenceTask, crop_count: int) -> int:
    return math.ceil(STARTUP_SECONDS + SECONDS_PER_CROP * crop_count)


class _DeferredPredictor(Predictor):
    """Queues each call's requests and blocks until another thread supplies their results. None ends the queue."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.calls: SimpleQueue[tuple[Sequence[PredictionRequest], Future[list[Prediction]]] | None] = SimpleQueue()

    def run_requests(
        self, requests: Sequence[PredictionRequest], progress: Progress = ignore_progress
    ) -> list[Prediction]:
        if not requests:
            return []
        self.calls.put((requests, future := Future[list[Prediction]]()))
        return future.result()


def _run_requests(requests: Sequence[PredictionRequest], predictor: Predictor, progress: Progress) -> list[Prediction]:
    return predictor.run_requests(requests, progress)


class ModelRunner:
    """Its methods must be called inside `JobScheduler.acquire_slot`."""

    def __init__(self, model: str, scheduler: JobScheduler, metrics: ServerMetrics) -> None:
        """Call this on the main thread, the only one on which ZeroGPU emulates CUDA."""
        global _gpu_predictor
        self.uses_zerogpu, self._scheduler, self._metrics = is_on_zerogpu(), scheduler, metrics
        if self.uses_zerogpu:
            import spaces

            # Every backbone is loaded now, because ZeroGPU may delete the weight files at launch.
            _gpu_predictor = Predictor(Bundle.open(model))
            _gpu_predictor.load_backbones(members := _gpu_predictor.manifest.members)
            self._run_on_gpu = spaces.GPU(duration=_estimate_gpu_seconds)(_run_on_gpu)
            with ThreadPoolExecutor(1) as pool:
                self.detector = pool.submit(Detector.load, model, "cpu").result()
                pool.submit(self.detector.predictor.load_backbones, members).result()
        else:
            self.detector = Detector.load(model)

    @property
    def batches_files(self) -> bool:
        return self.uses_zerogpu or self.detector.predictor.batch_size > 1

    def run_inference[Output](self, handle: JobHandle, task: InferenceTask[Output], crop_count: int) -> Output:
        """Run `task`, which makes `crop_count` forward passes, in one GPU call."""
        if self.uses_zerogpu:
            try:
                with self._scheduler.suspend_job(handle):
                    return self._run_on_gpu(task, crop_count)
            except Cancelled:
                raise
            except Exception as error:
                # spaces 0.51 names the cause in a Gradio error's title, and later versions in the exception's class.
                is_quota_error = "quota" in f"{type(error).__name__} {getattr(error, 'title', '')}".lower()
                self._metrics.cpu_fallbacks.labels("quota" if is_quota_error else "error").inc()
                if not is_quota_error:
                    logger.warning("Falling back to the CPU: %s: %s", type(error).__name__, error)
        return task(self.detector.predictor, partial(self._scheduler.run_checkpoint, handle))

    def run_pipelines[Output](self, handle: JobHandle, tasks: Sequence[PipelineTask[Output]]) -> list[Output]:
        """With a GPU, run each task in turn up to its next prediction, then serve all their requests in one call."""
        progress = partial(self._scheduler.run_checkpoint, handle)
        if not self.batches_files:
            return [task(self.detector, progress) for task in tasks]
        outputs, blocked = [], []

        def wait_for_call(predictor: _DeferredPredictor) -> None:
            if call := predictor.calls.get():
                blocked.append((predictor, *call))

        with ThreadPoolExecutor(len(tasks)) as pool:
            for task in tasks:
                detector, predictor = copy.copy(self.detector), _DeferredPredictor(self.detector.manifest)
                detector.predictor = predictor
                outputs.append(pool.submit(task, detector, progress))
                outputs[-1].add_done_callback(partial(lambda calls, _: calls.put(None), predictor.calls))
                wait_for_call(predictor)
            while blocked:
                batch, blocked = blocked, []
                requests = [request for _, own_requests, _ in batch for request in own_requests]
                try:
                    progress(0, 0)
                    predictions = iter(self.run_inference(handle, partial(_run_requests, requests), len(requests)))
                    failure = None
                except Exception as error:  # Every blocked task must be resumed.
                    failure = error
                for predictor, own_requests, future in batch:
                    if failure:
                        future.set_exception(failure)
                    else:
                        future.set_result(list(islice(predictions, len(own_requests))))
                    wait_for_call(predictor)
        return [output.result() for output in outputs]
