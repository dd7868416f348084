"""Replays a recording's inputs through `torch_ref.published`, and names the results as the recording does."""

import torch
from torch import nn

from tests.parity.recordings import add_prefix, stack_rows
from torch_ref.published import ppo, recnn, recnn_networks, uaas, uaas_episodes
from torch_ref.published.episodic import REINFORCE

RECNN_METHODS = {
    "basic": recnn.ChooseREINFORCE.basic_reinforce,
    "off-policy": recnn.ChooseREINFORCE.reinforce_with_correction,
    "top-k": recnn.ChooseREINFORCE.reinforce_with_TopK_correction,
}


def to_numpy(tensor):
    return tensor.detach().numpy().copy()


class NamedParameters:
    """Networks' parameters under their recorded names."""

    def __init__(self, **networks):
        self.parameters = {
            f"{name}.{index}.{kind}": weight
            for name, network in networks.items()
            for index, layer in enumerate(x for x in network.modules() if isinstance(x, nn.Linear))
            for kind, weight in (("w", layer.weight), ("b", layer.bias))
        }

    def load_initial_values(self, recording):
        for name, weight in self.parameters.items():
            weight.data = torch.tensor(recording.initial[name])
        return self

    def get_values(self):
        return {name: to_numpy(weight) for name, weight in self.parameters.items()}

    def get_gradients(self):
        return {name: to_numpy(weight.grad) for name, weight in self.parameters.items() if weight.grad is not None}

    def get_step_results(self):
        return add_prefix("grad", self.get_gradients()) | add_prefix("after", self.get_values())

    def get_optimizer_state(self, *optimizers):
        states = {weight: state for optimizer in optimizers for weight, state in optimizer.state.items()}
        return {
            f"final/{label}/{name}": to_numpy(states[weight][key])
            for label, key in (("m", "exp_avg"), ("v", "exp_avg_sq"), ("slow", "slow_buffer"))
            for name, weight in self.parameters.items()
            if key in states.get(weight, ())
        }


def to_tensors(inputs):
    return {name: [*map(torch.tensor, x)] if isinstance(x, tuple) else torch.tensor(x) for name, x in inputs.items()}


def replay_episodic(recording):
    hp, (features, *hidden, actions) = recording.hp, recording.get_widths("policy")
    agent = REINFORCE(features, actions, "cpu", hp.lr, hidden)
    weights, results = NamedParameters(policy=agent.policy_net).load_initial_values(recording), {}
    for k, episode in enumerate(map(to_tensors, recording.inputs)):
        steps = zip(episode["obs"], episode["action"], strict=True)
        log_probs = [agent.select_action(*((x[None], a[None]) if hp.column else (x, a)))[1] for x, a in steps]
        loss = agent.get_loss(episode["reward"].tolist(), log_probs, hp.gamma, "cpu")
        agent.update_params(loss)
        results |= add_prefix(
            f"u{k}",
            {"logp": to_numpy(torch.stack(log_probs)).ravel(), "loss": loss.item()} | weights.get_step_results(),
        )
    return results | weights.get_optimizer_state(agent.optimizer)


def replay_uaas(recording):
    hp, (features, *hidden) = recording.hp, recording.get_widths("trunk")
    heads = recording.get_hidden_widths("actor"), recording.get_hidden_widths("critic")
    model = uaas_episodes.ACModel(features, recording.get_widths("actor")[-1], True, hp.column, hidden, *heads)
    weights = NamedParameters(trunk=model.trunk, actor=model.actor, critic=model.critic).load_initial_values(recording)
    optimizer = torch.optim.Adam(model.parameters(), hp.lr)
    args = uaas_episodes.Config(hp.gamma, hp.gae_lambda, hp.max_grad_norm, hp.use_gae, hp.use_discounted)
    update = {
        "reinforce": uaas.update_parameters_reinforce,
        "baseline": uaas.update_parameters_with_baseline,
        "switching": uaas.UAASParameterUpdate(hp.alpha, hp.epsilon),
    }[recording.variant]
    unclipped, results = {}, {}
    for name, weight in weights.parameters.items():
        weight.register_hook(lambda gradient, name=name: unclipped.update({name: to_numpy(gradient)}))
    for k, episode in enumerate(map(to_tensors, recording.inputs)):
        with torch.no_grad():
            distribution, value = model(episode["obs"])
        sb = uaas_episodes.episode_batch(episode["obs"], episode["action"], episode["reward"], value.flatten(), args)
        names = {"value": "value", "returns": "discounted_reward", "adv_mc": "advantage", "adv_gae": "advantage_gae"}
        row = {name: to_numpy(sb[key]) for name, key in names.items()} | update(optimizer, model, sb, args)
        row |= (
            {"logp": to_numpy(distribution.log_prob(sb["action"]))}
            | weights.get_step_results()
            | add_prefix("grad", unclipped)
        )
        if recording.variant != "reinforce":
            row |= add_prefix("clipped", weights.get_gradients())
        if recording.variant == "switching":
            row |= {"flags": update.flags, "q": update.q, "j": update.j}
        results |= add_prefix(f"u{k}", row)
    return results | weights.get_optimizer_state(optimizer)


def replay_ppo(recording):
    hp, (features, *hidden, actions) = recording.hp, recording.get_widths("actor")
    actor = ppo.ActorModel(features, actions, hidden)
    critic = ppo.CriticModel(recording.get_widths("critic")[0], recording.get_hidden_widths("critic"))
    weights = NamedParameters(actor=actor, critic=critic).load_initial_values(recording)
    adam = torch.optim.Adam(weights.parameters.values(), hp.lr)
    settings = (hp.n_step, hp.batch_size, hp.gamma, hp.clip, hp.entropy_weight, hp.gradient_clip)
    learner = ppo.Optimizer("cpu", actor, critic, adam, *settings)
    minibatches, results = [], {}
    adam.register_step_post_hook(lambda *_: minibatches.append(weights.get_step_results()))
    for k, episode in enumerate(recording.inputs):
        memory = ppo.Memory()
        for step in zip(*(episode[x] for x in ("obs", "critic_obs", "action", "old_logp", "reward")), strict=True):
            memory.add(*step)
        minibatches.clear()
        row = {"mean_loss": learner.learn(memory, episode["perm"])}
        row |= {"returns": to_numpy(learner.targets), "adv": to_numpy(learner.advantages)}
        row |= {"entropy_weight": learner.entropy_weight, "clip": learner.epsilon}
        results |= add_prefix(
            f"u{k}", row | add_prefix("mb", stack_rows(learner.group_losses)) | stack_rows(minibatches)
        )
    return results | weights.get_optimizer_state(adam)


def replay_recnn(recording, dropout=0.0):
    hp, (features, *hidden, items) = recording.hp, recording.get_widths("policy")
    policy = recnn_networks.DiscreteActor(features, items, hidden)
    per_call = {
        "critic": recnn_networks.Critic(features, items, recording.get_hidden_widths("critic"), dropout=dropout)
    }
    if recording.variant != "basic":
        per_call["behaviour"] = recnn_networks.Beta(features, items, recording.get_hidden_widths("behaviour"))
    weights = NamedParameters(policy=policy, **per_call).load_initial_values(recording)
    nets = recnn_networks.make_nets(policy, *per_call.values())
    targets = NamedParameters(target_policy=nets["target_policy_net"], target_critic=nets["target_value_net"])
    optimizers = recnn_networks.make_optimizers(nets, hp.lr, hp.weight_decay, hp.behaviour_weight_decay, hp.ranger)
    params = vars(hp) | {"reinforce": recnn.ChooseREINFORCE(RECNN_METHODS[recording.variant])}
    names = {"logp": "pi_log_prob", "pseudo_reward": "pseudo_reward", "value_loss": "value_loss"}
    if recording.variant != "basic":
        names |= {"ratio": "correction", "behaviour_loss": "behaviour_loss"}
    if recording.variant == "top-k":
        names |= {"lambda": "lambda_k"}
    calls, steps, results = [], 0, {}
    for n, call in enumerate(map(to_tensors, recording.inputs)):
        batch, debug = call | {"action": nn.functional.one_hot(call["action"], items)}, {}
        draws = recnn.Draws(*map(call.get, ("draw_policy", "draw_behaviour", "reward_kept", "critic_kept")))
        report = recnn.reinforce_update(batch, params, nets, optimizers, "cpu", debug, None, True, n, draws)
        calls.append(
            {name: to_numpy(debug[key]) for name, key in names.items()} | NamedParameters(**per_call).get_step_results()
        )
        if report:
            row = {"step": report["step"], "policy_loss": report["policy"], "returns": params["reinforce"].returns}
            results |= add_prefix(
                f"u{steps}",
                row | NamedParameters(policy=policy).get_step_results() | add_prefix("after", targets.get_values()),
            )
            steps += 1
    return results | add_prefix("step", stack_rows(calls)) | weights.get_optimizer_state(*optimizers.values())


def replay_torch(recording, **options):
    replays = {"episodic": replay_episodic, "uaas": replay_uaas, "ppo": replay_ppo, "recnn": replay_recnn}
    return replays[recording.family](recording, **options)
