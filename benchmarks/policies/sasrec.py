"""RecTools' SASRec, run in its own virtual environment: sasrec.py HISTORY USERS OUTPUT

Writes the lists after each epoch, with the cumulative training time.
"""

import logging
import sys
import time
from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch
from pytorch_lightning import Trainer, seed_everything
from rectools.dataset import Dataset
from rectools.models import SASRecModel
from rectools.models.nn.item_net import IdEmbeddingsItemNet

EPOCH_COUNT = 6
# The fastest configuration within 0.001 of the best mAP, of eight that were evaluated at the 1 October cutoff.
SETTINGS = {"n_factors": 64, "n_blocks": 1, "session_max_len": 200, "n_negatives": 32, "lr": 0.003, "batch_size": 32}


def train_epochs(
    history: pd.DataFrame, users: pd.Series, epoch_count: int, accelerator: str = "cpu", **settings: Any
) -> Iterator[pd.DataFrame]:
    """Train on `history` with `settings` on `accelerator`, yielding lists for `users` for `epoch_count` epochs."""
    logging.disable(logging.INFO)
    seed_everything(0, verbose=False)
    # Shuffle each basket's lines, which are unordered. If they stay sorted by item, the model mostly learns that order.
    order_lines = history.sample(frac=1, random_state=0).sort_values("day", kind="stable")
    order_lines["datetime"] = pd.to_datetime(order_lines["day"]) + pd.to_timedelta(
        order_lines.groupby(["user_id", "day"]).cumcount(), "s"
    )
    dataset = Dataset.construct(order_lines.assign(weight=1.0)[["user_id", "item_id", "weight", "datetime"]])
    trainer_options = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    model = SASRecModel(
        n_heads=1,
        loss="sampled_softmax",
        item_net_block_types=(IdEmbeddingsItemNet,),
        get_trainer_func=lambda: Trainer(accelerator=accelerator, devices=1, **trainer_options),
        recommend_torch_device=accelerator,
        **settings,
    )
    wall_seconds = cpu_seconds = 0.0
    for epoch in range(1, epoch_count + 1):
        wall_seconds, cpu_seconds = wall_seconds - time.perf_counter(), cpu_seconds - time.process_time()
        model.fit_partial(dataset, 1, 1)
        wall_seconds, cpu_seconds = wall_seconds + time.perf_counter(), cpu_seconds + time.process_time()
        lists = model.recommend(users, dataset, k=50, filter_viewed=False, on_unsupported_targets="ignore")
        yield lists[["user_id", "item_id", "rank"]].assign(epoch=epoch, wall=wall_seconds, cpu=cpu_seconds)


if __name__ == "__main__":
    torch.set_num_interop_threads(1)
    query_users = pd.read_csv(sys.argv[2])["user_id"]
    pd.concat(train_epochs(pd.read_csv(sys.argv[1]), query_users, EPOCH_COUNT, **SETTINGS)).to_csv(
        sys.argv[3], index=False
    )
