# @package _global_
# 32, 16 and 8 bits.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      quant: none,int16,int8
