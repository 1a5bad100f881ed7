"""The estimator of the KL divergence, for losses and for metrics."""

from typing import Any

import numpy as np

LOG_RATIO_LIMIT = 20  # keeps exp() finite
KL_LIMIT = 10  # for one token


def estimate_kl(log_ratio: Any) -> Any:
    """Return the per-token k3 estimate of KL(q || p). `log_ratio` is an array or tensor of log p - log q under q."""
    log_ratio = log_ratio.clip(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
    expm1 = np.expm1(log_ratio) if isinstance(log_ratio, np.ndarray) else log_ratio.expm1()
    return (expm1 - log_ratio).clip(max=KL_LIMIT)
