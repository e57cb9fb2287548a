"""The adapter, in mteb's own retrieval task over local clips."""

import csv

import pytest

import freezeframe

mteb = pytest.importorskip("mteb")


def task_of(table):
    import datasets
    from mteb.abstasks.retrieval import AbsTaskRetrieval

    with table.open(newline="") as file:
        rows = list(csv.DictReader(file))
    names = sorted({row["video"] for row in rows})
    # The hub's tasks hold their videos' bytes, in a column that would be decoded by torchcodec.
    files = [{"bytes": table.with_name(name).read_bytes(), "path": name} for name in names]
    corpus = datasets.Dataset.from_dict({"id": names, "video": files}).cast_column("video", datasets.Video())
    queries = datasets.Dataset.from_list([{"id": str(n), "text": row["caption"]} for n, row in enumerate(rows)])
    answers = {str(number): {row["video"]: 1} for number, row in enumerate(rows)}

    class LocalClips(AbsTaskRetrieval):
        metadata = mteb.get_task("MSRVTTT2V").metadata.model_copy(update={"name": "LocalClips"})

        def load_data(self, **options):
            split = {"queries": queries, "corpus": corpus, "relevant_docs": answers, "top_ranked": None}
            self.dataset, self.data_loaded = {"default": {"test": split}}, True

    return LocalClips()


def test_mteb_gives_our_recall_and_never_takes_one_models_result_for_anothers(clips, trained, monkeypatch):
    monkeypatch.setenv("MTEB_CACHE", "results")
    encoder = freezeframe.load_for_mteb(trained, ["data.workers=0"])
    assert isinstance(encoder, mteb.EncoderProtocol)
    (result,) = mteb.evaluate(encoder, task_of(clips), cache=mteb.ResultCache("results"), co2_tracker=False)
    ours, (theirs,) = freezeframe.evaluate(trained, clips)["t2v"], result.scores["test"]
    for k in (1, 5, 10):
        assert 100 * theirs[f"recall_at_{k}"] == pytest.approx(ours[f"R{k}"], abs=0.01)
    other = freezeframe.load_for_mteb(trained, ["eval.frames=1"])
    assert other.mteb_model_meta.revision != encoder.mteb_model_meta.revision
