# @package _global_
# How does latency scale with threads? Add target.threads=1,2,4,8 on a larger machine.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      target.threads: 1,2
