"""Running experiments: `fit`, `resume` and `load`, the host loop, results, policies and the `Learner`."""
