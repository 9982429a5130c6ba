import threading

from duto.blobs import BlobStore, Writer, blob_store_of, location_of
from duto.model.plan import PipeOptions, Plan
from duto.runner import blob_sweeper
from tests.runner.parts import HOME


def test_deletions_past_the_bound_are_left_for_a_sweep(tmp_path, monkeypatch, caplog):
    options = PipeOptions(blobs=location_of(tmp_path))
    store, is_storage_back, delete = (
        blob_store_of("in", HOME, options),
        threading.Event(),
        BlobStore.delete,
    )
    monkeypatch.setattr(blob_sweeper, "MAX_UNDELETED", 5)
    monkeypatch.setattr(
        BlobStore, "delete", lambda *given: is_storage_back.wait() and delete(*given)
    )
    plan = Plan(name="test", url=HOME, filters=[], pipes={"in": options}, traits={})
    sweeper = blob_sweeper.BlobSweeper(plan, {"in"}, post=print)
    for _ in range(20):
        sweeper.delete("in", [store.put(b"body", Writer.HOP)])
    is_storage_back.set()
    sweeper.close()
    assert 20 - len(store.listing()) in (5, 6)  # One may have left the queue already.
    assert len(caplog.messages) == 1
