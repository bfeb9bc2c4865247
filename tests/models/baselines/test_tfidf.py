import numpy as np
import pytest

from egokit.models.baselines.ridge import RidgeSolver
from egokit.models.baselines.tfidf import NgramSimilarity, TfidfVectorizer


def test_vectorizer_keeps_frequent_terms_with_idf_weights():
    vectorizer = TfidfVectorizer(["cut egg", "cut egg", "cut pan"], max_terms=2)
    texts = ["Egg, egg: cut a pan", "wait"]
    weights = np.log([4 / 3, 4 / 2])
    expected = np.array([weights / np.linalg.norm(weights), [0, 0]])
    assert vectorizer.transform(texts).toarray() == pytest.approx(expected)


def test_ngram_similarity_counts_unseen_terms_in_norm():
    similarity = NgramSimilarity(["cut", "peel"])
    assert similarity.compute_similarity("cut", "cut") == pytest.approx(1 / 4)
    assert similarity.compute_similarity("cut onions", "cut") == pytest.approx(0.5**0.5 / 4)


def test_ridge_solver_matches_explicit_cross_validation():
    rng, penalties = np.random.default_rng(0), np.logspace(-1, 3, 9)
    inputs = rng.normal(size=(30, 8))
    targets = inputs @ rng.normal(size=(8, 3)) + 3 * rng.normal(size=(30, 3))
    solvers = [np.linalg.solve(inputs.T @ inputs + p * np.eye(8), inputs.T) for p in penalties]
    errors = [
        ((targets - inputs @ solver @ targets) ** 2).sum() / (30 - np.trace(inputs @ solver)) ** 2
        for solver in solvers
    ]
    solver = RidgeSolver(inputs.T @ inputs, 30)
    weights, penalty = solver.fit(inputs.T @ targets, (targets**2).sum(), penalties)
    assert penalty == penalties[np.argmin(errors)]
    assert weights == pytest.approx(solvers[np.argmin(errors)] @ targets, abs=1e-5)
