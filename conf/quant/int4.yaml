weight_bits: 4
activation_bits: 4
