"""Feature importance of an objective's tree ensemble."""

import re

import numpy as np
import polars as pl


def compute_split_gains(model_text: str) -> pl.DataFrame:
    """Return each `feature` of the LightGBM model `model_text` with its total split `gain`, in descending order.

    The text is parsed directly because importing LightGBM takes a second.
    """
    names, feature, gain = (
        " ".join(re.findall(rf"^{field}=(.*)", model_text, re.MULTILINE)).split()
        for field in ("feature_names", "split_feature", "split_gain")
    )
    total_gain = np.bincount(np.array(feature, int), np.array(gain, float), len(names)).astype(float)
    return pl.DataFrame({"feature": names, "gain": total_gain}).sort("gain", "feature", descending=[True, False])
