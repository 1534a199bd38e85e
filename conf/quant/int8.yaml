weight_bits: 8
activation_bits: 8
