"""LightGBM's raw scores, bit for bit, computed from a model's text without LightGBM.

Row-by-row tree traversal is dominated by branch mispredictions. Here a block of rows is first encoded as one byte per
row and *channel* (a feature's rank among its thresholds, or the outcomes of eight categorical splits). Then every split
is applied to the whole block without branching, which the compiler vectorizes. A row's state is the leftmost leaf of
its current subtree, so only a right branch changes it.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...workspace.cores import get_cpu_count
from ...workspace.kernels import compile_kernel

ROWS_PER_BLOCK = 256
MAX_LEAVES = 256
RANKS_PER_CHANNEL = 255
ROWS_PER_THREAD = 16 * ROWS_PER_BLOCK
# LightGBM's kZeroThreshold, and the layout of its `decision_type`.
ZERO_THRESHOLD = np.float32(1e-35)
CATEGORICAL, DEFAULT_LEFT, MISSING_ZERO, MISSING_NAN = 1, 2, 4, 8


class Channels(NamedTuple):
    """Channel c reads `feature[c]` and `starts[c]:stops[c]` of `thresholds` or, if categorical, of `right_bits`."""

    feature: NDArray[np.int64]
    decision: NDArray[np.int64]
    starts: NDArray[np.int64]
    stops: NDArray[np.int64]
    thresholds: NDArray[np.float32]
    right_bits: NDArray[np.uint8]


class Splits(NamedTuple):
    """The splits of all trees. Tree t has the splits `offsets[t]:offsets[t + 1]`.

    A row whose state is `node_state` moves to `right_state` if `byte & mask > rank`.
    """

    offsets: NDArray[np.int64]
    channel: NDArray[np.uint32]
    mask: NDArray[np.uint8]
    rank: NDArray[np.uint8]
    node_state: NDArray[np.uint8]
    right_state: NDArray[np.uint8]
    leaves: NDArray[np.float64]


class TreeEnsemble:
    """A single-output boosted model, parsed from `model_text`, the result of `Booster.model_to_string()`."""

    def __init__(self, model_text: str) -> None:
        header, *trees = map(_parse_fields, model_text.partition("\nend of trees")[0].split("\nTree="))
        if header.get("num_tree_per_iteration") != "1" or "average_output" in header:
            raise ValueError("model_text must be a boosted LightGBM model with one output.")
        if any(tree["is_linear"] != "0" or int(tree["num_leaves"]) > MAX_LEAVES for tree in trees):
            raise ValueError(f"Every tree in model_text must have constant leaves, and at most {MAX_LEAVES} of them.")
        self.feature_names = header["feature_names"].split()

        def concatenate_field(name: str, dtype: type) -> NDArray:
            return np.array(" ".join(tree[name] for tree in trees).split(), dtype)

        offsets = np.cumsum([0, *(int(tree["num_leaves"]) - 1 for tree in trees)])
        children = concatenate_field("left_child", np.int64), concatenate_field("right_child", np.int64)
        node_state, right_state, leaves = _label_nodes(offsets, *children, concatenate_field("leaf_value", np.float64))
        self._channels, channel, mask, rank = _build_channels(
            concatenate_field("split_feature", np.int64),
            concatenate_field("decision_type", np.int64),
            concatenate_field("threshold", np.float64),
            [members for tree in trees for members in _parse_left_categories(tree)],
        )
        self._splits = Splits(offsets, channel, mask, rank, node_state, right_state, leaves)

    def predict(self, matrix: NDArray[np.float32], columns: NDArray[np.int32] | None = None) -> NDArray[np.float64]:
        """Return the raw score of each row of `matrix`. The model's feature i is column `columns[i]`, by default i."""
        column_indices = np.array(range(len(self.feature_names)) if columns is None else columns, np.int64)
        if (
            len(column_indices) != len(self.feature_names)
            or column_indices.min() < 0
            or column_indices.max() >= matrix.shape[1]
        ):
            raise ValueError(
                f"The model has {len(self.feature_names)} features, so `columns` must hold that many indices "
                f"into a matrix of {matrix.shape[1]} columns."
            )
        matrix = np.ascontiguousarray(matrix, np.float32)
        scores = np.empty(len(matrix))

        def score_slice(start: int) -> None:
            rows = slice(start, start + ROWS_PER_THREAD)
            _score_rows(matrix[rows], column_indices, self._channels, self._splits, scores[rows])

        if len(matrix) <= ROWS_PER_THREAD:
            score_slice(0)
        else:
            with ThreadPoolExecutor(get_cpu_count()) as pool:
                list(pool.map(score_slice, range(0, len(matrix), ROWS_PER_THREAD)))
        return scores


def _parse_fields(block: str) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in block.splitlines())


def _parse_left_categories(tree: dict[str, str]) -> list[NDArray[np.uint8]]:
    """Return, for each categorical split of `tree` in node order, a flag for each category that goes left."""
    if tree["num_cat"] == "0":
        return []
    words = np.array(tree["cat_threshold"].split(), "<u4")
    sets = np.split(words, np.array(tree["cat_boundaries"].split(), int)[1:-1])
    return [np.unpackbits(members.view(np.uint8), bitorder="little") for members in sets]


def _build_channels(
    feature: NDArray[np.int64],
    decision: NDArray[np.int64],
    threshold: NDArray[np.float64],
    left_categories: list[NDArray],
) -> tuple[Channels, NDArray[np.uint32], NDArray[np.uint8], NDArray[np.uint8]]:
    """Group the splits into channels, and return the channels and each split's channel, mask and rank."""
    categorical = decision & CATEGORICAL > 0
    decision = np.where(categorical, CATEGORICAL, decision)
    # A float32 is at most a threshold exactly when it is at most the threshold rounded down.
    with np.errstate(over="ignore"):
        rounded = threshold.astype(np.float32)
    rounded = np.where(rounded > threshold, np.nextafter(rounded, np.float32("-inf")), rounded)
    channel, mask = np.zeros(len(feature), np.uint32), np.full(len(feature), 255, np.uint8)
    rank, categorical_index = np.zeros(len(feature), np.uint8), np.cumsum(categorical) - 1
    table: list[tuple[int, int, int, int]] = []
    thresholds: list[float] = []
    right_bits: list[int] = []
    group = feature * 16 + decision
    order = np.argsort(group, kind="stable")
    for nodes in np.split(order, np.flatnonzero(np.diff(group[order], prepend=-1)))[1:]:
        channel_key = feature[nodes[0]], decision[nodes[0]]
        if categorical[nodes[0]]:
            for byte_nodes in np.split(nodes, range(8, len(nodes), 8)):
                channel[byte_nodes], mask[byte_nodes] = len(table), 1 << np.arange(len(byte_nodes))
                goes_right = np.full(max(len(left_categories[i]) for i in categorical_index[byte_nodes]), 255, np.uint8)
                for bit, i in enumerate(categorical_index[byte_nodes]):
                    goes_right[: len(left_categories[i])] ^= left_categories[i] << bit
                table.append((*channel_key, len(right_bits), len(right_bits) + len(goes_right)))
                right_bits.extend(goes_right.tolist())
        else:
            distinct, index = np.unique(rounded[nodes], return_inverse=True)
            channel[nodes], rank[nodes] = len(table) + index // RANKS_PER_CHANNEL, index % RANKS_PER_CHANNEL
            for channel_thresholds in np.split(distinct, range(RANKS_PER_CHANNEL, len(distinct), RANKS_PER_CHANNEL)):
                table.append((*channel_key, len(thresholds), len(thresholds) + len(channel_thresholds)))
                thresholds.extend(channel_thresholds.tolist())
    features, decisions, starts, stops = np.array(table, np.int64).reshape(-1, 4).T.copy()
    channels = Channels(
        features, decisions, starts, stops, np.array(thresholds, np.float32), np.array(right_bits, np.uint8)
    )
    return channels, channel, mask, rank


@compile_kernel()
def _label_nodes(
    offsets: NDArray[np.int64], left: NDArray[np.int64], right: NDArray[np.int64], values: NDArray[np.float64]
) -> tuple[NDArray[np.uint8], NDArray[np.uint8], NDArray[np.float64]]:
    """Label each node, and its right child, by its leftmost leaf. LightGBM lists a parent before its children."""
    node_state, right_state = np.empty(len(left), np.uint8), np.empty(len(left), np.uint8)
    leaves = np.zeros((len(offsets) - 1, MAX_LEAVES))
    for tree in range(len(offsets) - 1):
        first, stop = offsets[tree], offsets[tree + 1]
        for node in range(stop - 1, first - 1, -1):
            node_state[node] = ~left[node] if left[node] < 0 else node_state[first + left[node]]
            right_state[node] = ~right[node] if right[node] < 0 else node_state[first + right[node]]
        for leaf in range(stop - first + 1):
            leaves[tree, leaf] = values[first + tree + leaf]
    return node_state, right_state, leaves


@compile_kernel()
def _encode_block(matrix: NDArray[np.float32], columns: NDArray[np.int64], channels: Channels, out: NDArray) -> None:
    """Fill `out[channel, row]` for one block of rows."""
    values, ranks = np.zeros(ROWS_PER_BLOCK, np.float32), np.empty(ROWS_PER_BLOCK, np.int32)
    for c in range(len(channels.feature)):
        decision, start, stop = channels.decision[c], channels.starts[c], channels.stops[c]
        if c == 0 or channels.feature[c] != channels.feature[c - 1]:
            column = np.uint64(columns[channels.feature[c]])
            for r in range(len(matrix)):
                value = matrix[r, column]
                values[r] = np.float32(0) if abs(value) <= ZERO_THRESHOLD else value
        if decision == CATEGORICAL:
            for r in range(len(matrix)):
                out[c, r] = channels.right_bits[start + int(values[r])] if -1 < values[r] < stop - start else 255
            continue
        ranks[:] = 0
        zero_rank = 0
        for threshold in channels.thresholds[start:stop]:
            zero_rank += threshold < 0
            for r in range(ROWS_PER_BLOCK):
                ranks[r] += values[r] > threshold
        missing_rank = (
            (0 if decision & DEFAULT_LEFT else RANKS_PER_CHANNEL)
            if decision & (MISSING_ZERO | MISSING_NAN)
            else zero_rank
        )
        zero_rank = missing_rank if decision & MISSING_ZERO else zero_rank
        for r in range(ROWS_PER_BLOCK):
            out[c, r] = missing_rank if np.isnan(values[r]) else zero_rank if values[r] == 0 else ranks[r]


@compile_kernel()
def _score_rows(
    matrix: NDArray[np.float32], columns: NDArray[np.int64], channels: Channels, splits: Splits, out: NDArray
) -> None:
    encoded = np.zeros((len(channels.feature), ROWS_PER_BLOCK), np.uint8)
    state, sums = np.empty(ROWS_PER_BLOCK, np.uint8), np.empty(ROWS_PER_BLOCK)
    for start in range(0, len(matrix), ROWS_PER_BLOCK):
        block = matrix[start : start + ROWS_PER_BLOCK]
        _encode_block(block, columns, channels, encoded)
        sums[:] = 0
        for tree in range(len(splits.leaves)):
            first, stop = np.uint64(splits.offsets[tree]), np.uint64(splits.offsets[tree + 1])
            state[:] = splits.node_state[first] if first < stop else 0
            for node in range(first, stop):
                channel, mask, rank = splits.channel[node], splits.mask[node], splits.rank[node]
                node_state = splits.node_state[node]
                state_delta = np.uint8(node_state ^ splits.right_state[node])
                for r in range(ROWS_PER_BLOCK):
                    goes_right = (state[r] == node_state) & (np.uint8(encoded[channel, r] & mask) > rank)
                    state[r] ^= state_delta if goes_right else np.uint8(0)
            for r in range(len(block)):
                sums[r] += splits.leaves[tree, state[r]]
        for r in range(len(block)):
            out[start + r] = sums[r]
