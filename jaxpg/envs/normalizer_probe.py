"""Detection of wrappers that normalize observations or rewards with running statistics.

Such statistics are not part of the policy: evaluation starts without them, and a loaded policy lacks them.

The probe replaces the wrapper's input with a synthetic signal for five episodes. Episodes 0, 2 and 4 alternate
between +1 and -1; episode 1 has a large amplitude and episode 3 a large offset. A normalizer attenuates episode 2 or
shifts episode 4 down. Counters, curricula, frame stacks, noise and per-episode statistics do neither.
"""

import numpy as np

from jaxpg.errors import UserError

EPISODE_LENGTH = 24
_ALTERNATING = np.resize(np.float32([1, -1]), EPISODE_LENGTH)
PROBE_SIGNAL = np.stack([_ALTERNATING, 1e4 * _ALTERNATING, _ALTERNATING, 1e8 + _ALTERNATING, _ALTERNATING])
"""Shape (5, EPISODE_LENGTH)."""
MIN_ATTENUATION = 20
MIN_SHIFT = 1000


def is_normalized(outputs: np.ndarray) -> bool:
    """Return whether `outputs`, of shape (5, EPISODE_LENGTH, size), respond to `PROBE_SIGNAL` as a normalizer's do."""
    # The first half of an episode may hold stacked frames of the one before, and its last step may hold a reset.
    baseline, after_amplitude, after_offset = np.asarray(outputs[::2, EPISODE_LENGTH // 2 : -1], float)
    with np.errstate(all="ignore"):
        changes = np.diff(baseline, axis=0)
        follows_signal = (changes[1:] * changes[:-1] < 0).all(0)
        gain, later_gain = np.abs(changes).max(0), np.abs(np.diff(after_amplitude, axis=0)).max(0)
        is_attenuated = (later_gain > 0) & (later_gain * MIN_ATTENUATION < gain)
        is_shifted = after_offset.max(0) < baseline.min(0) - MIN_SHIFT * gain
    return bool((follows_signal & (is_attenuated | is_shifted)).any())


def reject_normalizer(class_name: str, normalizes_observations: bool, normalizes_rewards: bool) -> None:
    """Raise a `UserError` that names the built-in replacement, if either flag is set."""
    detected = {"observations": normalizes_observations, "rewards": normalizes_rewards}
    if names := [name for name, is_detected in detected.items() if is_detected]:
        raise UserError(
            f"{class_name} normalizes {' and '.join(names)} with running statistics, which evaluation and a saved"
            " policy do not have, so the reported returns would be wrong. Remove the normalization from the"
            " environment. Use --normalise-observations and --normalise-rewards, whose statistics are saved."
        )
