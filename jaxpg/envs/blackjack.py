"""Blackjack with the rules of Gymnasium's Blackjack-v1: Sutton and Barto's game, dealt from an infinite deck."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces
from jax import Array

# The dealer's longest hand is six aces, a six and five more aces; two of those are dealt at the start.
MAX_DEALER_DRAWS = 10
# Two aces and nineteen more make 21, and either action then ends the game.
MAX_GAME_STEPS = 20


class Hand(NamedTuple):
    points: Array
    """The sum of the cards, with every ace counted as 1."""
    has_ace: Array

    @classmethod
    def from_cards(cls, first: Array, second: Array) -> "Hand":
        return cls(first, first == 1).add_card(second)

    def add_card(self, card: Array) -> "Hand":
        return Hand(self.points + card, self.has_ace | (card == 1))

    @property
    def has_usable_ace(self) -> Array:
        return self.has_ace & (self.points <= 11)

    @property
    def total(self) -> Array:
        return jnp.where(self.has_usable_ace, self.points + 10, self.points)


@struct.dataclass
class BlackjackState(environment.EnvState):
    player: Hand
    shown_card: Array
    hidden_card: Array
    terminated: Array


@struct.dataclass
class BlackjackParams(environment.EnvParams):
    max_steps_in_episode: int = MAX_GAME_STEPS


def draw_cards(key: Array, count: int) -> Array:
    """Draw an even `count` of cards, from 1 (an ace) to 10. Each random word gives two, with a bias below 10⁻⁷."""
    pairs = (jax.random.bits(key, (count // 2,), jnp.uint32) % (13 * 13)).astype(jnp.int32)
    return jnp.minimum(jnp.concatenate([pairs // 13, pairs % 13]) + 1, 10)


def deal_hands(cards: Array) -> BlackjackState:
    """Return the initial state for four cards: the dealer's shown card, the hidden card, and the player's two."""
    return BlackjackState(jnp.int32(0), Hand.from_cards(cards[2], cards[3]), cards[0], cards[1], jnp.bool_(False))


def apply_action(state: BlackjackState, hit: Array, cards: Array) -> tuple[BlackjackState, Array]:
    """Return the next state and the reward, given the next `MAX_DEALER_DRAWS` cards of the deck."""
    player = state.player.add_card(jnp.where(hit, cards[0], 0))
    is_bust = player.points > 21
    reward = jnp.where(hit, jnp.where(is_bust, -1, 0), _compute_final_reward(state, cards)).astype(jnp.float32)
    return BlackjackState(state.time + 1, player, state.shown_card, state.hidden_card, is_bust | ~hit), reward


def _compute_final_reward(state: BlackjackState, cards: Array) -> Array:
    """Return the reward for sticking. The dealer draws to 17. A player's two-card 21 beats a drawn 21."""
    dealer = Hand.from_cards(state.shown_card, state.hidden_card)
    natural_wins = (state.time == 0) & (state.player.total == 21) & (dealer.total != 21)
    for index in range(MAX_DEALER_DRAWS):
        dealer = dealer.add_card(jnp.where(dealer.total < 17, cards[index], 0))
    return jnp.where(natural_wins | (dealer.total > 21), 1, jnp.sign(state.player.total - dealer.total))


class Blackjack(environment.Environment[BlackjackState, BlackjackParams]):
    """Observes (player's total, dealer's shown card, usable ace). Action 0 sticks, 1 hits. Rewards are 1, 0 or -1."""

    @property
    def default_params(self) -> BlackjackParams:
        return BlackjackParams()

    @property
    def name(self) -> str:
        return "Blackjack-v1"

    @property
    def num_actions(self) -> int:
        return 2

    def reset_env(self, key: Array, params: BlackjackParams) -> tuple[Array, BlackjackState]:
        state = deal_hands(draw_cards(key, 4))
        return self.get_obs(state), state

    def step_env(
        self, key: Array, state: BlackjackState, action: int | float | Array, params: BlackjackParams
    ) -> tuple[Array, BlackjackState, Array, Array, dict[str, Array]]:
        state, reward = apply_action(state, jnp.asarray(action) != 0, draw_cards(key, MAX_DEALER_DRAWS))
        return self.get_obs(state), state, reward, state.terminated, {}

    def get_obs(self, state: BlackjackState, params: BlackjackParams | None = None, key: Array | None = None) -> Array:
        return jnp.stack([state.player.total, state.shown_card, state.player.has_usable_ace], dtype=jnp.float32)

    def is_terminated(self, state: BlackjackState, params: BlackjackParams) -> Array:
        return state.terminated

    def action_space(self, params: BlackjackParams | None = None) -> spaces.Discrete:
        return spaces.Discrete(2)

    def observation_space(self, params: BlackjackParams | None = None) -> spaces.Box:
        return spaces.Box(np.float32([4, 1, 0]), np.float32([31, 10, 1]), (3,), jnp.float32)  # type: ignore[arg-type]
