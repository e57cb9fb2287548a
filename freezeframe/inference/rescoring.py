"""From embeddings to scores: cosine similarity, QB-Norm, dual softmax (DSL), and reranking a shortlist."""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from freezeframe.batch import Embeddings
    from freezeframe.inference.embedder import Embedder

Scorer = Callable[[slice, slice], np.ndarray]  # From slices of the captions and of the videos to their scores.
DEFAULT_SHORTLIST = 20
CENTRED_TEMPERATURE = 0.04  # Centring spreads cosines out, so a model's own would be too low.
_SCORES_AT_ONCE = 1 << 22


def cosine_scorer(texts: np.ndarray, videos: np.ndarray) -> Scorer:
    """Cosine similarity, from L2-normalised embeddings (C, E) and (V, E)."""
    # In float32, a matmul's last bit depends on where its rows lie in the block, which would break ties.
    texts, videos = texts.astype(np.float64), videos.astype(np.float64)
    return lambda captions, clips: (texts[captions] @ videos[clips].T).astype(np.float32)


def hubness(items: np.ndarray, queries: np.ndarray, temperature: float) -> np.ndarray:
    """(N,): the log-sum-exp of each item's cosines with all queries, from unit vectors (N, E) and (Q, E).

    A hub lies close to every query, and so wins queries that are not its own. QB-Norm subtracts this from its scores.
    """
    found = [np.empty(0)]
    size = max(1, _SCORES_AT_ONCE // len(queries))
    for start in range(0, len(items), size):
        logits = items[start : start + size].astype(np.float64) @ queries.T / temperature
        top = logits.max(axis=1, keepdims=True)
        found.append(temperature * (top[:, 0] + np.log(np.exp(logits - top).sum(axis=1))))
    return np.concatenate(found)


def shortlisted(scores: np.ndarray, count: int) -> np.ndarray:
    """(Q, N) bool: each query's best `count`. Ties at the cut all stay out, so that none is broken by position."""
    if count >= scores.shape[1]:
        return np.ones(scores.shape, bool)
    return scores > -np.partition(-scores, count, axis=1)[:, count, None]


def reordered(scores: np.ndarray, chosen: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """(Q, N) with `gains` added where `chosen`. The other scores are lowered together if any would overtake those."""
    scores = scores.astype(np.float64)
    scores[chosen] += gains
    worst = scores.min(axis=1, where=chosen, initial=np.inf, keepdims=True)
    best_other = scores.max(axis=1, where=~chosen, initial=-np.inf, keepdims=True)
    return scores - np.where(~chosen & (best_other >= worst), best_other - worst + 1e-6, 0)


class Scorers(NamedTuple):
    """What each direction ranks by."""

    t2v: Scorer
    v2t: Scorer


def query_bank_scorers(texts: np.ndarray, videos: np.ndarray, bank: np.ndarray, temperature: float) -> Scorers:
    """Query-bank normalisation (QB-Norm; Bogolin et al., 2022) by inverted softmax.

    It lowers each video's scores by its hubness among other captions, so it can serve a single query. A video's own
    ranking of captions stays as it was.
    """
    cosine = cosine_scorer(texts, videos)
    offsets = hubness(videos, bank, temperature).astype(np.float32)
    return Scorers(lambda captions, clips: cosine(captions, clips) - offsets[clips], cosine)


def centred_bank_scorers(texts: np.ndarray, videos: np.ndarray, bank: np.ndarray, temperature: float) -> Scorers:
    """QB-Norm after centring: captions on the bank's mean, and videos on their own. It too can serve a single query."""

    def centred(vectors: np.ndarray, among: np.ndarray) -> np.ndarray:
        vectors = vectors - among.mean(axis=0)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)

    return query_bank_scorers(centred(texts, bank), centred(videos, videos), centred(bank, bank), temperature)


def dual_softmax_scorers(texts: np.ndarray, videos: np.ndarray, temperature: float) -> Scorers:
    """Dual softmax (DSL): each cosine times its softmax over all test queries."""
    cosine = cosine_scorer(texts, videos)
    video_hubness = hubness(videos, texts, temperature).astype(np.float32)
    text_hubness = hubness(texts, videos, temperature).astype(np.float32)

    def weighted(scores: np.ndarray, normaliser: np.ndarray) -> np.ndarray:
        # In float32 the small weights would all round to zero, and tie.
        return scores * np.exp((scores - normaliser).astype(np.float64) / temperature)

    return Scorers(
        lambda captions, clips: weighted(cosine(captions, clips), video_hubness[clips]),
        lambda captions, clips: weighted(cosine(captions, clips), text_hubness[captions, None]),
    )


def reranked_scorers(first: Scorers, embedder: Embedder, text: Embeddings, video: Embeddings, count: int) -> Scorers:
    """A first stage's scorers, with each query's best `count` reordered by the reranker."""
    first_equal_text, first_equal_video = _first_equal(text), _first_equal(video)

    def gains(captions: np.ndarray, clips: np.ndarray) -> np.ndarray:
        distinct, inverse = np.unique(np.stack([captions, clips], axis=1), axis=0, return_inverse=True)
        return embedder.rerank(text, video, distinct)[inverse.ravel()]

    def t2v(captions: slice, clips: slice) -> np.ndarray:
        scores = first.t2v(captions, clips)
        chosen = shortlisted(scores, count)
        rows, columns = np.nonzero(chosen)
        return reordered(scores, chosen, gains(first_equal_text[captions][rows], first_equal_video[clips][columns]))

    def v2t(captions: slice, clips: slice) -> np.ndarray:
        scores = first.v2t(captions, clips).T
        chosen = shortlisted(scores, count)
        rows, columns = np.nonzero(chosen)
        return reordered(scores, chosen, gains(first_equal_text[captions][columns], first_equal_video[clips][rows])).T

    return Scorers(t2v, v2t)


def _first_equal(embeddings: Embeddings) -> np.ndarray:
    """For each, the index of the first that equals it. Equal ones are reranked once, so that they still tie exactly."""
    arrays = [tensor.numpy() for tensor in embeddings if tensor is not None]
    seen: dict[int, int] = {}
    hashes = (hash(b"".join(array.tobytes() for array in sample)) for sample in zip(*arrays))
    return np.array([seen.setdefault(value, index) for index, value in enumerate(hashes)])
