# @package _global_
# Does a larger batch lower the time per image?
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      eval.batch_size: 1,4,16,32
