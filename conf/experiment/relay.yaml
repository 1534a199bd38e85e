# @package _global_
# Relay's scheme against the default.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      quant: int8,relay
