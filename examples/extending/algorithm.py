"""An algorithm of your own: a median baseline, and SAPO's loss (Soft Adaptive Policy Optimization).

tandem run --model smollm2 --optimizer.updates 2 \
  --algorithm.advantage algorithm.py:above_median --algorithm.loss algorithm.py:sapo
"""

import numpy as np


def above_median(group):
    """Gets one prompt's rewards, and returns an advantage for each. A single outlier can't move this baseline."""
    median = np.median(group.rewards)
    return group.rewards - median, {"median": median}


def sapo(tokens):
    """Gets the trained tokens of a micro-batch, and returns a loss for each. A smooth gate replaces PPO's clip."""
    temperature = 1 + 0.05 * (tokens.advantages <= 0)
    gate = (temperature * (tokens.ratio() - 1)).sigmoid() * 4 / temperature
    return -gate * tokens.advantages, {"gate": gate}
