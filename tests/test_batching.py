import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from detector.core.settings import Settings
from detector.inference.batching import Batcher
from detector.server.rate_limits import Visitor
from detector.server.services import Services
from tests.samples import portrait, side_by_side


@given(st.integers(1, 4), st.lists(st.tuples(st.integers(1, 2), st.lists(st.integers(), max_size=6)), max_size=8))
def test_each_caller_gets_its_own_outputs_from_batches_within_the_size(size, calls):
    batcher, sizes = Batcher(size), []

    def call(factor, items):
        def work(batch):
            sizes.append(len(batch))
            time.sleep(0.001)
            return [factor * item for item in batch]

        return batcher.run(factor, work, items)

    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda one: call(*one), calls))
    assert outputs == [[factor * item for item in items] for factor, items in calls]
    assert sum(sizes) == sum(map(len, outputs)) and all(0 < one <= size for one in sizes)


def test_queued_callers_share_a_batch_and_its_failure():
    batcher, batches, begun = Batcher(8), [], threading.Event()

    def work(batch):
        batches.append(sorted(batch))
        begun.set()
        while batch == [0] and len(batcher._queues["same"]) < 3:
            time.sleep(0.001)
        if 2 in batch:
            raise MemoryError
        return batch

    with ThreadPoolExecutor(4) as pool:
        first = pool.submit(batcher.run, "same", work, [0])
        begun.wait()
        others = [pool.submit(batcher.run, "same", work, [item]) for item in (1, 2, 3)]
    assert first.result() == [0] and batches == [[0], [1, 2, 3]]
    assert all(isinstance(other.exception(), MemoryError) for other in others)
    assert batcher.run("same", work, [4]) == [4]


def test_photos_in_one_batch_keep_their_own_scores(detector, monkeypatch):
    photos = [portrait(seed=seed, fake=seed % 2) for seed in range(5)] + [side_by_side(portrait(), portrait(seed=7))]
    alone = [detector.analyze(photo)["faces"] for photo in photos]
    monkeypatch.setattr(detector.predictor, "batch_size", 4)
    with ThreadPoolExecutor(6) as pool:
        together = [result["faces"] for result in pool.map(detector.analyze, photos)]
    for faces, known in zip(together, alone, strict=True):
        assert [face["scores"] for face in faces] == [pytest.approx(face["scores"], abs=0.03) for face in known]


def test_the_files_of_one_job_share_batches_when_the_device_batches(tiny, detector, tmp_path, monkeypatch):
    paths = [tmp_path / f"{seed}.png" for seed in range(6)]
    for seed, path in enumerate(paths):
        portrait(seed=seed, fake=seed % 2).save(path)
    paths[2].write_bytes(b"text")
    services, batch_sizes = Services(Settings(model=str(tiny.bundle))), []
    predictor = services.models.detector.predictor
    predictor.batch_size, run_batch = 4, predictor._run_batch
    monkeypatch.setattr(predictor, "_run_batch", lambda batch: batch_sizes.append(len(batch)) or run_batch(batch))
    with services.scheduler.admit_job(Visitor("one", False)) as job:
        results = {index: analysis.result for index, analysis in services.analyze_files(job, paths)}
    assert sorted(batch_sizes) == [1, 4] and results.pop(2)["error"]
    for index, result in results.items():
        assert result["score"] == pytest.approx(detector.analyze(paths[index])["score"], abs=0.03)
