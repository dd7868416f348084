import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.envs.toy_text import blackjack as original
from scipy import stats

from jaxpg.envs.blackjack import MAX_DEALER_DRAWS, MAX_GAME_STEPS, Blackjack, apply_action, deal_hands, draw_cards

ENV = Blackjack()


@jax.jit
def reset_game(cards):
    return deal_hands(cards), ENV.get_obs(deal_hands(cards))


@jax.jit
def step_game(state, hit, cards):
    state, reward = apply_action(state, hit, cards)
    return state, (ENV.get_obs(state), reward, state.terminated)


@pytest.fixture
def compare_games(monkeypatch):
    """A function that compares both games on one deck, and returns (steps, cards used, reward)."""
    reference = gymnasium.make("Blackjack-v1").unwrapped

    def compare_games(cards, hit_count):
        deck = [*cards, *[10] * MAX_DEALER_DRAWS]
        deck_size = len(deck)
        monkeypatch.setattr(original, "draw_card", lambda _: int(deck.pop(0)))
        state, observation = reset_game(np.int32(deck[:4]))
        np.testing.assert_array_equal(observation, reference.reset()[0])
        for step_count in range(1, hit_count + 2):
            state, (observation, reward, terminated) = step_game(
                state, step_count <= hit_count, np.int32(deck[:MAX_DEALER_DRAWS])
            )
            expected = reference.step(int(step_count <= hit_count))
            assert (tuple(observation.tolist()), float(reward), bool(terminated)) == expected[:3], cards
            if terminated:
                return step_count, deck_size - len(deck), float(reward)
        raise AssertionError("sticking must end the game")

    return compare_games


@pytest.mark.parametrize("deck", [original.deck, [1, 1, 1, 2, 3, 6, 10]], ids=["standard", "many aces"])
def test_blackjack_transitions_match_gymnasium(compare_games, deck):
    rng = np.random.default_rng(0)
    rewards = {compare_games(rng.choice(deck, 30), hit_count=rng.integers(4))[2] for _ in range(600)}
    assert rewards == {-1, 0, 1}


@pytest.mark.parametrize(
    ("cards", "hit_count", "reward"),
    [([5, 6, 1, 10, 10], 0, 1), ([1, 10, 10, 1], 0, 0), ([1, 10, 5, 6, 10], 1, 0), ([1, 6, 10, 8], 0, 1)],
    ids=["natural beats a drawn 21", "two naturals draw", "dealer's natural is only 21", "dealer stands on soft 17"],
)
def test_blackjack_scores_naturals_and_soft_hands(compare_games, cards, hit_count, reward):
    assert compare_games(cards, hit_count)[2] == reward


def test_max_game_steps_equals_the_longest_game(compare_games):
    assert compare_games([10, 10] + [1] * 30, hit_count=30)[0] == ENV.default_params.max_steps_in_episode


def test_max_dealer_draws_equals_the_longest_dealer_hand(compare_games):
    def count_max_draws(hand):
        if original.sum_hand(hand) >= 17:
            return 0
        key = (sum(hand), 1 in hand)
        if key not in cache:
            cache[key] = 1 + max(count_max_draws([*hand, card]) for card in range(1, 11))
        return cache[key]

    cache = {}
    assert max(count_max_draws([a, b]) for a in range(1, 11) for b in range(1, 11)) == MAX_DEALER_DRAWS
    assert compare_games([1, 1, 10, 7, 1, 1, 1, 1, 6, 1, 1, 1, 1, 1], hit_count=0) == (1, 4 + MAX_DEALER_DRAWS, 0)


def test_draw_cards_is_independent_and_unbiased():
    first, second = np.asarray(draw_cards(jax.random.key(0), 200_000)).reshape(2, -1) - 1
    probabilities = np.bincount(original.deck)[1:] / 13
    counts = np.bincount(10 * first + second, minlength=100)
    assert stats.chisquare(counts, np.outer(probabilities, probabilities).ravel() * len(first)).pvalue > 1e-3


@jax.jit
def simulate_games(stick_threshold):
    def run_game(key):
        def step(carry, key):
            observation, state, reward, terminated, truncated, _ = ENV.step(
                key, carry[1], carry[0][0] < stick_threshold
            )
            return (observation, state), (reward, terminated, truncated)

        keys = jax.random.split(key, MAX_GAME_STEPS + 1)
        reward, terminated, truncated = jax.lax.scan(step, ENV.reset(keys[0]), keys[1:])[1]
        last = jnp.argmax(terminated)
        return reward[last], last, terminated.any() & ~(truncated & ~terminated).any()

    return jax.vmap(run_game)(jax.random.split(jax.random.key(0), 20_000))


@pytest.mark.parametrize("stick_threshold", [0, 17, 20])
def test_blackjack_reward_and_length_distributions_match_gymnasium(stick_threshold):
    reference, games = gymnasium.make("Blackjack-v1").unwrapped, []
    for _ in range(5000):
        observation, hit_count = reference.reset(seed=None if games else 0)[0], 0
        while not (result := reference.step(int(observation[0] < stick_threshold)))[2]:
            observation, hit_count = result[0], hit_count + 1
        games.append((result[1], hit_count))
    reward, hit_count, is_terminated = map(np.asarray, simulate_games(stick_threshold))
    assert is_terminated.all()
    cells = [3 * np.minimum(n, 2) + r + 1 for r, n in [(reward, hit_count), np.transpose(games)]]
    table = np.array([np.bincount(x.astype(int), minlength=9) for x in cells])
    assert stats.chi2_contingency(table[:, table.any(0)]).pvalue > 1e-3


def test_blackjack_observation_is_float32_and_inside_the_space():
    observation, _ = ENV.reset(jax.random.key(0))
    assert observation.dtype == jnp.float32
    assert ENV.observation_space(ENV.default_params).contains(observation)
