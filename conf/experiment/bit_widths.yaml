# @package _global_
# What do fewer bits cost in accuracy, and do they buy speed?
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      quant.weight_bits: 8,6,4,2
      quant.activation_bits: 8,4
