"""The oracle: every updater again in plain PyTorch and plain loops. It never imports JAX or jaxpg."""
