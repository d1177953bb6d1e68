"""Inference scores, compared with the torch network and with reference implementations."""

import subprocess
import sys
from dataclasses import replace

import faiss
import numpy as np
import polars as pl
import pytest
import torch
from morrow.events.dates import to_day_number
from morrow.features.orders import Orders
from morrow.ranking.policy.ann_search import IndexSearch, build_index
from morrow.ranking.policy.exact_search import UserItemPairs
from morrow.ranking.policy.inputs import detect_surprises
from morrow.ranking.policy.model import Policy
from morrow.ranking.policy.network import compute_states
from morrow.training.policy import batches
from morrow.training.policy.network import TABLES, compute_sampled_softmax, move_to_device, unroll_cell


def select_user_orders(orders, user, end_offset=None):
    start, end = orders.offsets[user], orders.offsets[user + 1] if end_offset is None else end_offset
    return Orders(np.array([0, end - start]), orders.day[start:end], orders.item[start:end])


def run_training_network(dataset, policy, steps, negative_count, seed=0):
    """Run the training network on the single sequence `steps`, which must start at a user's first step."""
    data, rows = dataset.data, policy.items["row"].to_numpy()
    is_surprising = detect_surprises(data.orders, policy.items["group"].to_numpy(), 7)
    rng = np.random.default_rng(seed)
    sampler = batches.BatchSampler(
        data, rows, data.shown + 1, is_surprising, negative_count, policy.metadata.repeat, rng
    )
    user = data.steps.user[steps]
    restart = np.where(np.diff(user, prepend=-1), user, -1)
    batch = move_to_device(sampler.build_batch(steps[None], restart[None], slice(None)), torch.device("cpu"))
    weights = {name: torch.from_numpy(values) for name, values in policy.weights.items()}
    weights |= {name: weights[name][batch.rows].requires_grad_() for name in TABLES}
    zeros = torch.zeros(data.orders.user_count, weights["vectors"].shape[1])
    return compute_sampled_softmax(
        weights, batch, unroll_cell(weights, batch, zeros[:1], zeros).states, entropy=True
    ), weights["vectors"]


@pytest.mark.parametrize("repeat", [True, False])
def test_training_and_ranking_give_same_probabilities(dataset, repeat, monkeypatch):
    monkeypatch.setattr(batches, "HISTORY_SAMPLE_COUNT", 100)
    policy, data, steps = dataset.fit(boost=4, topics=12, repeat=repeat), dataset.data, np.arange(40)
    (log_p, entropy), _ = run_training_network(dataset, policy, steps, negative_count=1000)
    all_items = np.arange(len(data.items))
    for step in steps:
        day, (start, end) = data.steps.day[step], data.steps.order_offsets[step : step + 2]
        bound_policy = policy.bind_items(data.items, data.popularity.get_day_counts(day), np.ones(len(all_items), bool))
        log_pi = bound_policy.score_users(
            select_user_orders(data.orders, data.steps.user[step], start), day
        ).compute_log_pi(0 * all_items, all_items)
        assert log_p[start:end].tolist() == pytest.approx(log_pi[data.orders.item[start:end]], abs=0.02)
        assert entropy[step].item() == pytest.approx(-(np.exp(log_pi) * log_pi).sum(), abs=0.02)


def test_sampled_normaliser_is_unbiased(dataset, fitted_policy, monkeypatch):
    def compute_inverse_probabilities(negative_count, history_sample_count, seed):
        monkeypatch.setattr(batches, "HISTORY_SAMPLE_COUNT", history_sample_count)
        return (
            (-run_training_network(dataset, fitted_policy, np.arange(16), negative_count, seed)[0].log_p)
            .exp()
            .detach()
            .numpy()
        )

    exact, sampled = (
        compute_inverse_probabilities(1000, 100, 0),
        np.array([compute_inverse_probabilities(20, 3, seed) for seed in range(200)]),
    )
    assert (sampled / exact).std(axis=0).mean() > 0.02
    np.testing.assert_allclose(sampled.mean(axis=0), exact, rtol=0.05)


def test_embedding_gradient_matches_finite_differences(dataset, fitted_policy):
    def compute_log_likelihood(policy):
        result, vectors = run_training_network(dataset, policy, np.arange(16), 1000)
        return result.log_p.sum(), vectors

    value, vectors = compute_log_likelihood(fitted_policy)
    (gradient,) = torch.autograd.grad(value, vectors)
    direction = (gradient / gradient.norm()).numpy()
    perturbed = [
        compute_log_likelihood(
            replace(
                fitted_policy, weights=fitted_policy.weights | {"vectors": vectors.detach().numpy() + h * direction}
            )
        )
        for h in (0.01, -0.01)
    ]
    assert (perturbed[0][0] - perturbed[1][0]).item() / 0.02 == pytest.approx(gradient.norm().item(), rel=0.01)


def test_state_uses_only_last_steps(dataset, fitted_policy):
    data, rows = dataset.data, fitted_policy.items["row"].to_numpy()
    user = np.bincount(data.steps.user).argmax()
    all_orders = select_user_orders(data.orders, user)
    is_recent = all_orders.day >= np.unique(all_orders.day)[-3]
    recent_orders = Orders(np.array([0, is_recent.sum()]), all_orders.day[is_recent], all_orders.item[is_recent])

    def compute_state(orders, history_length):
        return compute_states(
            fitted_policy.weights, orders, rows, np.zeros(len(orders.day), bool), orders.offsets[1:], history_length
        )

    assert np.array_equal(compute_state(all_orders, 3), compute_state(recent_orders, 500))
    assert not np.allclose(compute_state(all_orders, 4), compute_state(recent_orders, 500))


@pytest.mark.parametrize("exclude_ordered", [False, True])
@pytest.mark.parametrize("k", [1, 30, 5000])
def test_top_returns_highest_scoring_allowed_items(dataset, fitted_policy, k, exclude_ordered):
    orders, all_items = dataset.data.orders, np.arange(len(dataset.data.items))
    allowed = np.random.default_rng(2).random(len(all_items)) < 0.9
    scores = dataset.score_users(fitted_policy, allowed)
    users, items = scores.get_top_items(k, exclude_ordered)
    for user in range(orders.user_count):
        log_pi, top_items = scores.compute_log_pi(np.full(len(all_items), user), all_items), items[users == user]
        is_eligible = allowed & ~(exclude_ordered & np.isin(all_items, select_user_orders(orders, user).item))
        assert np.exp(log_pi[allowed]).sum() == pytest.approx(1, abs=1e-4)
        assert is_eligible[top_items].all()
        assert len(set(top_items)) == len(top_items)
        assert np.array_equal(log_pi[top_items], np.sort(log_pi[is_eligible])[::-1][:k])


def test_scores_are_bit_identical_across_batching_and_reload(dataset, fitted_policy, tmp_path):
    fitted_policy.save(tmp_path / "a [directory]")
    bound_policy, batch_scores = (
        dataset.bind_policy(Policy.load(tmp_path / "a [directory]")),
        dataset.score_users(fitted_policy),
    )
    items, (users, top_items) = np.arange(len(dataset.data.items) + 1), batch_scores.get_top_items(100)
    for user in range(dataset.data.orders.user_count):
        user_scores = bound_policy.score_users(
            select_user_orders(dataset.data.orders, user), to_day_number(dataset.until)
        )
        assert np.array_equal(
            user_scores.compute_log_pi(0 * items, items), batch_scores.compute_log_pi(0 * items + user, items)
        )
        assert np.array_equal(user_scores.get_top_items(100)[1], top_items[users == user])


def test_scoring_handles_unknown_user_no_users_and_no_items(dataset, fitted_policy):
    day, empty_array = to_day_number(dataset.until), np.zeros(0, np.int32)
    unknown_user = Orders(np.array([0, 0]), empty_array, empty_array)
    assert (
        dataset.bind_policy(fitted_policy).score_users(unknown_user, day).get_top_items(1)[1]
        == dataset.data.popularity.get_day_counts(day).argmax()
    )
    assert (
        dataset.bind_policy(fitted_policy)
        .score_users(Orders(np.array([0]), empty_array, empty_array), day)
        .get_top_items(5)[1]
        .size
        == 0
    )
    masked_scores = dataset.score_users(fitted_policy, np.zeros(len(dataset.data.items), bool))
    assert masked_scores.get_top_items(5)[1].size == 0
    assert np.isfinite(masked_scores.compute_log_pi(np.array([0, 1]), np.array([3, len(dataset.data.items)]))).all()
    empty_policy = fitted_policy.bind_items(pl.Series([], dtype=pl.String), np.zeros(0, np.float32), np.zeros(0, bool))
    assert empty_policy.score_users(unknown_user, day).get_top_items(5)[1].size == 0


def test_index_agrees_with_exact_search(make_dataset):
    rng = np.random.default_rng(0)
    rows = [(u, d, 500 * (u % 32) + int(i)) for u in range(2000) for d in range(4) for i in 500 * rng.random(8) ** 2]
    dataset = make_dataset(rows)
    policy = dataset.fit(min_users=1, index_from=10_000)
    assert policy.index is not None
    assert np.array_equal(policy.index, dataset.fit(min_users=1, index_from=10_000).index)
    allowed, day = rng.random(len(dataset.data.items)) < 0.9, to_day_number(dataset.until)
    indexed, exact = dataset.bind_policy(policy, allowed), dataset.bind_policy(replace(policy, index=None), allowed)
    recalls, top_item_shares = [], []
    for user in range(30):
        orders = select_user_orders(dataset.data.orders, user)
        approximate_scores, exact_scores = indexed.score_users(orders, day), exact.score_users(orders, day)
        retrieved, (query_users, expected_items) = (
            approximate_scores.get_top_items(200, True)[1],
            exact_scores.get_top_items(200, True),
        )
        assert allowed[retrieved].all()
        assert len(set(retrieved) - set(orders.item)) == 200
        assert approximate_scores.compute_log_pi(query_users, expected_items) == pytest.approx(
            exact_scores.compute_log_pi(query_users, expected_items), abs=0.05
        )
        recalls.append(np.isin(expected_items, retrieved).mean())
        top_item_shares.append(np.isin(expected_items, indexed.searches[0].top_item_search.items).mean())
    assert np.mean(top_item_shares) < 0.9 < 0.97 < np.mean(recalls)


def generate_isotropic_embeddings(dimensions):
    """Return embeddings with no clusters and negligible item biases, the worst case for an inverted file index."""
    rng = np.random.default_rng(0)
    vectors, queries = (rng.standard_normal((count, dimensions), np.float32) for count in (60_000, 128))
    return vectors, 0.01 * rng.standard_normal(len(vectors), np.float32), queries


def test_nprobe_increases_until_recall_target_is_met():
    vectors, base, queries = generate_isotropic_embeddings(10)
    result, holdout_queries = build_index(vectors, base, queries[:64], 0), queries[64:]
    items, empty_pairs = (
        np.arange(len(vectors), dtype=np.int32),
        UserItemPairs(np.zeros(65, np.int64), np.zeros(0, np.int32)),
    )
    expected_items = np.argpartition(-(holdout_queries @ vectors.T + base), 200)[:, :200]

    def compute_recall(index):
        retrieved = IndexSearch(index, items, items, vectors, base)(holdout_queries, empty_pairs, 200).item
        return np.mean([np.isin(*pair) for pair in zip(expected_items, retrieved, strict=True)])

    tuned_index, low_nprobe_index = (faiss.deserialize_index(result.serialized) for _ in range(2))
    low_nprobe_index.nprobe = 32
    assert compute_recall(low_nprobe_index) < 0.9 < 0.97 < compute_recall(tuned_index)


def test_index_is_omitted_when_recall_is_too_low():
    result = build_index(*generate_isotropic_embeddings(64), 0)
    assert result.serialized is None
    assert result.recall < 0.9


def test_ranking_imports_neither_torch_nor_faiss():
    code = "import sys, morrow.ranking.policy.model; sys.exit('torch' in sys.modules or 'faiss' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_matches_cpu(dataset, fitted_policy):
    cuda_policy = dataset.fit(boost=4, topics=12, device="cuda")
    assert (
        np.abs(dataset.compute_probabilities(cuda_policy) - dataset.compute_probabilities(fitted_policy))
        .sum(axis=1)
        .mean()
        < 0.05
    )
