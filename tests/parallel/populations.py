"""A population for a config, below the level of `fit`."""

from jaxpg.config.presets import resolve_config
from jaxpg.experiment.group_trainer import GroupTrainer
from jaxpg.experiment.sweeps import plan_env_groups
from jaxpg.parallel.compiling import Compiler
from jaxpg.parallel.population import Population, compile_population


class TracingCompiler:
    def compile(self, traced):
        """Compile nothing."""


def make_population(config, plan=None, compiles=True):
    (group,) = plan_env_groups(resolve_config(config))
    trainer = GroupTrainer(group)
    plan = plan or trainer.choose_sharding()
    with Compiler(plan.platform) as compiler:
        programs = compile_population(
            lambda shared: trainer.make_algorithm(plan, {}),
            trainer.runs,
            plan,
            None,
            compiler if compiles else TracingCompiler(),
        )
    return Population(programs, trainer.runs)
